"""Runs a container of a manifest as the kubelet would, with this machine's files for its image."""

import contextlib
import shlex
import sys
from pathlib import Path

import yaml

from meshtrace.settings import PROXY_PORT
from tests.support.proxied import Proxy
from tests.support.real_engines import free_port, serving
from tests.support.traced import ROOT

TOKEN = "a-token-for-the-test"
_IMAGE = ("/bin", "/etc", "/lib", "/lib64", "/usr", sys.base_prefix, sys.prefix, ROOT)


def unprivileged(folder, writable, readable=(), user=65534, hostname="pod"):
    """The words that run a command with no capability, on a read-only root. It needs root itself.

    `writable` maps each path inside to a folder outside.
    """
    (root := folder / "root").mkdir(parents=True)
    mounts = [(path, path, "bind,ro") for path in (*_IMAGE, *readable) if Path(path).exists()]
    mounts += [(path, path, "rbind") for path in ("/dev", "/proc", "/sys")]
    mounts += [(outside, inside, "bind") for inside, outside in writable.items()]
    steps = [["mount", "-t", "tmpfs", "-o", "mode=755", "none", root]]
    for source, target, options in mounts:
        steps += [["mkdir", "-p", f"{root}{target}"], ["mount", "-o", options, source, f"{root}{target}"]]
    for outside in writable.values():
        outside.mkdir()
        outside.chmod(0o777)
    steps += [["mount", "-o", "remount,ro", root], ["hostname", hostname]]
    script = " && ".join(["umask 022", *(shlex.join(map(str, step)) for step in steps), 'exec "$@"'])
    become = [f"--reuid={user}", f"--regid={user}", "--clear-groups", "--no-new-privs", "--bounding-set=-all"]
    return ["unshare", "--mount", "--uts", "sh", "-c", script, "sh", "chroot", root, "setpriv", *become]


def containers(stack_folder):
    patch = yaml.safe_load((stack_folder / "kubernetes/sidecar/patch.yaml").read_text())
    return {one["name"]: one for one in patch["spec"]["template"]["spec"]["containers"]}


@contextlib.contextmanager
def sidecar(container, engine, folder):
    """Only the two ports differ from the manifest. The pod's name is the folder's."""
    port = free_port()
    ports = {str(PROXY_PORT): port, "http://127.0.0.1:8000": engine.url}
    command = [ports.get(word, word) for word in container["command"] + container["args"]]
    volumes = {one["mountPath"]: folder / one["name"] for one in container["volumeMounts"]}
    env = {one["name"]: one.get("value", TOKEN) for one in container["env"]}
    under = unprivileged(
        folder, volumes, user=container["securityContext"]["runAsUser"], hostname=folder.name
    )
    url, journal = f"http://127.0.0.1:{port}", Path(env["MESHTRACE_JOURNAL"])
    ready_url = url + container["startupProbe"]["httpGet"]["path"]
    env |= {"PYTHONPATH": str(ROOT), "HOME": "/nonexistent"}
    with serving([*under, sys.executable, "-m", *command], ready_url, env) as process:
        yield Proxy(url, process, journal=volumes[str(journal.parent)] / journal.name)
