"""A network namespace, which is as good as another host. It needs root and iproute2."""

import contextlib
import os
import subprocess

NEAR, FAR = "10.254.77.1", "10.254.77.2"


@contextlib.contextmanager
def other_host():
    """Gives the words that run a command there. Its address is FAR."""
    name = f"mt{os.getpid()}"
    inside = ["ip", "netns", "exec", name]
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        for command in (
            ["ip", "link", "add", name, "type", "veth", "peer", "name", "far", "netns", name],
            ["ip", "addr", "add", f"{NEAR}/30", "dev", name],
            ["ip", "link", "set", name, "up"],
            [*inside, "ip", "addr", "add", f"{FAR}/30", "dev", "far"],
            [*inside, "ip", "link", "set", "far", "up"],
            [*inside, "ip", "link", "set", "lo", "up"],
        ):
            subprocess.run(command, check=True)
        yield inside
    finally:
        subprocess.run(["ip", "link", "del", name], check=False)
        subprocess.run(["ip", "netns", "del", name], check=True)
