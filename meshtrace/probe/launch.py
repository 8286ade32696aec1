"""Finds the analyser that a worker shares with the others of its service, or starts it."""

from __future__ import annotations

import _socket  # Not `socket`, which gevent and eventlet replace.
import contextlib
import hashlib
import importlib
import os
import re
import signal
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from meshtrace.probe import background
from meshtrace.settings import Settings
from meshtrace.version import __version__

Socket = _socket.socket

# Linux's abstract sockets leave no file, and need no writable folder.
HAS_ABSTRACT_SOCKETS = sys.platform == "linux"
_ATTEMPTS = 100  # Another worker may be between its `bind` and its `listen`.
_NAMESPACES = ("pid", "mnt", "time")  # The analyser must see the same processes, files and clock.
_PYTHON = re.compile(r"python|pypy", re.IGNORECASE)
_KEPT_VARIABLES = ("PYTHONHOME", "PYTHONPLATLIBDIR", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX")
# The first process ends at once, so that the analyser is no child of the app's.
BOOT = """# meshtrace analyser
import sys
sys.path[:] = [*filter(None, sys.path), *sys.argv[1:]]
import posix
posix.closerange(3, 2**20)
if posix.fork():
    posix._exit(0)
posix.setsid()
from meshtrace.analyser.main import run_as_process
run_as_process()
"""


def name_for(settings: Settings, service: str) -> str:
    """The same for workers that may share an analyser."""
    variables = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(("OTEL_", "MESHTRACE_", "XDG_CACHE")) and not name.startswith("MESHTRACE_RUN_")
    )
    # A name that nobody chose says nothing of which program this is.
    program = () if settings.service_name else (sys.argv[:1], _identity("."))
    places = [_identity(2), _identity(__file__), *(_identity(f"/proc/self/ns/{one}") for one in _NAMESPACES)]
    outputs = (settings.journal, settings.prometheus_port, settings.bundle, settings.objectives)
    analysis = (settings.sample_interval_s, settings.memory_counters)
    streams = [_identity(descriptor) for descriptor in _streams_named_by(settings.journal)]
    shared = (os.getuid(), __version__, sys.executable, service, program, *places, *outputs, *analysis)
    return hashlib.blake2b(ascii((shared, streams, variables)).encode(), digest_size=16).hexdigest()


def to_process(name: str, settings: Settings) -> Socket:
    """Raises OSError where no process can be started, and PermissionError for another user's socket."""
    address = _address(name)
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(ConnectionRefusedError, FileNotFoundError):
            return _connect(address)
        with contextlib.closing(_new_socket()) as listener:
            if not HAS_ABSTRACT_SOCKETS:
                Path(address).unlink(missing_ok=True)
            try:
                listener.bind(address)
            except OSError:
                time.sleep(0.001)
                continue
            listener.listen(_socket.SOMAXCONN)
            near = _connect(address)  # First, so that the analyser always has a worker to outlive.
            try:
                _spawn(listener, settings)
            except BaseException:
                near.close()
                raise
            return near
    raise OSError("its socket's name is taken")


def to_thread() -> Socket:
    """The one place where the analyser's code enters an app, by `MESHTRACE_ANALYSIS=thread` or from need."""
    main = importlib.import_module("meshtrace.analyser.main")
    with background.apart_from_the_app():
        near = Socket(fileno=main.run_as_thread().detach())
    near.setblocking(False)
    return near


def _new_socket() -> Socket:
    """Where the app has closed its stdout, the socket must not take that number."""
    import fcntl

    with contextlib.closing(Socket(_socket.AF_UNIX)) as made:
        return Socket(fileno=fcntl.fcntl(made.fileno(), fcntl.F_DUPFD_CLOEXEC, 3))


def _address(name: str) -> str:
    if HAS_ABSTRACT_SOCKETS:
        return f"\0meshtrace-{name}"
    folder = Path(os.environ.get("TMPDIR") or "/tmp", f"meshtrace-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if (found := folder.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
        raise OSError(f"{folder} is not private to this user")
    return str(folder / name)


def _connect(address: str) -> Socket:
    near = _new_socket()
    try:
        near.setblocking(False)
        near.connect(address)
        if sys.platform == "linux":
            _, uid, _ = struct.unpack("iII", near.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))
            if uid != os.geteuid():
                raise PermissionError("another user listens on its socket")
    except BaseException:
        near.close()
        raise
    return near


def _spawn(listener: Socket, settings: Settings) -> None:
    """The listener is its stdin. It holds nothing else of the app's, and no signal but SIGKILL reaches it."""
    import posix  # Not `os`, where gevent's `waitpid` would wait for the SIGCHLD that is held back.

    python, kept = _python(), _streams_named_by(settings.journal)
    closed = [(os.POSIX_SPAWN_OPEN, one, os.devnull, os.O_WRONLY, 0) for one in (1, 2) if one not in kept]
    env = {
        name: value for name, value in os.environ.items() if name[:6] != "PYTHON" or name in _KEPT_VARIABLES
    }
    with _sigchld_kept_from_the_app():
        pid = posix.posix_spawn(
            python,
            [python, "-S", "-c", BOOT, *_import_path()],
            env | {"MALLOC_ARENA_MAX": "1"},
            file_actions=[(os.POSIX_SPAWN_DUP2, listener.fileno(), 0), *closed],
            setsigmask=signal.valid_signals(),
        )
        with contextlib.suppress(ChildProcessError):  # The app ignores SIGCHLD, or has reaped it.
            posix.waitpid(pid, 0)


@contextlib.contextmanager
def _sigchld_kept_from_the_app() -> Iterator[None]:
    """Its handler may wait for the child that it is told of. Another thread may still get the signal."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    try:
        yield
        if sys.platform == "linux" and not _has_an_ended_child():
            signal.sigtimedwait([signal.SIGCHLD], 0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _has_an_ended_child() -> bool:
    try:
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False


def _python() -> str:
    """In a frozen or an embedding program, `sys.executable` would start the app itself again."""
    beside = os.path.join(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    for path in () if getattr(sys, "frozen", False) else (sys.executable, beside):
        if path and _PYTHON.match(os.path.basename(path)) and os.access(path, os.X_OK):
            return path
    raise OSError("no Python interpreter was found")


def _import_path() -> list[str]:
    """Our own folder, then installed packages, so that no module of the app's can hide one."""
    entries = [entry for entry in sys.path if type(entry) is str and os.path.isabs(entry)]
    installed = [entry for entry in entries if entry.endswith(("site-packages", "dist-packages"))]
    return list(dict.fromkeys([str(Path(__file__).parents[2]), *installed, *entries]))


def _streams_named_by(journal: Path | None) -> list[int]:
    """A journal at /dev/stdout means the app's stdout, which the analyser must then keep."""
    is_a_stream = journal is not None and str(journal).startswith(("/dev/", "/proc/"))
    return [one for one in (1, 2) if is_a_stream and _identity(one) == _identity(str(journal))]


def _identity(file: int | str) -> tuple[int, int] | None:
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_dev, found.st_ino
