"""Finds the engine, if any, that listens on a port of this host."""

from __future__ import annotations

import ipaddress
import os
import re
import socket
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from meshtrace.engines.metadata import Metadata
from meshtrace.hardware.source import read_text

_LISTEN = "0A"
_ANY = ("0.0.0.0", "::")


@dataclass(frozen=True)
class EnginePort:
    program: str
    pid: int
    address: str
    port: int
    folder: Path
    command: tuple[str, ...] = field(default=(), repr=False)

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "127.0.0.1"}.get(self.address, self.address)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def metadata(self, url: str, api_key: str | None, variables: Collection[str] = ()) -> Metadata:
        try:
            environment = psutil.Process(self.pid).environ()
        except (psutil.Error, OSError):
            environment = {}
        wanted = {name: environment[name] for name in ("OMP_NUM_THREADS", *variables) if name in environment}
        return Metadata(url, self.resolve, self.command, api_key, wanted)

    def resolve(self, path: str) -> Path:
        """A path of the engine's, which may have a container's file system of its own."""
        root = Path(f"/proc/{self.pid}/root")
        found = self.folder / path
        return root.joinpath(*found.parts[1:]) if os.access(root, os.R_OK) else found


def addresses_of(host: str) -> set[str]:
    try:
        return {str(entry[4][0]).partition("%")[0] for entry in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return set()


def is_this_host(addresses: Collection[str]) -> bool:
    parsed = [ipaddress.ip_address(address) for address in addresses]
    if any(address.is_loopback or address.is_unspecified for address in parsed):
        return True
    try:
        own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    except OSError:
        return False
    return not own.isdisjoint(addresses)


def find(programs: Collection[str], addresses: Collection[str], port: int) -> EnginePort | None:
    for listener in all_listeners(programs):
        bound = {listener.address, *addresses}
        reached = listener.address in addresses or not bound.isdisjoint(_ANY)
        if listener.port == port and reached:
            return listener
    return None


def all_listeners(programs: Collection[str], *, in_containers: bool = False) -> list[EnginePort]:
    """The listening sockets of the outermost process of each engine; by default, in our network namespace."""
    engines = dict(_engine_processes(programs))
    listeners = []
    for process, program in engines.items():
        try:
            if process.parent() not in engines:  # Ollama's runner listens too.
                folder, command = _folder(process), tuple(process.cmdline())
                sockets = _sockets(process) or (_sockets_in_container(process) if in_containers else [])
                listeners += [EnginePort(program, process.pid, *bound, folder, command) for bound in sockets]
        except psutil.Error:
            continue
    return listeners


def _engine_processes(programs: Collection[str]) -> Iterator[tuple[psutil.Process, str]]:
    for pid in psutil.pids():  # Not process_iter: its cache is shared with the app.
        try:
            process = psutil.Process(pid)
            command = process.cmdline()[:3] or [process.name()]
        except (psutil.Error, OSError):
            continue
        # The program itself, or what an interpreter was told to run.
        words = command if "python" in os.path.basename(command[0]).lower() else command[:1]
        names = {os.path.basename(word).lower().partition(".")[0] for word in words}
        if program := next((program for program in programs if program in names), None):
            yield process, program


def _sockets(process: psutil.Process) -> list[tuple[str, int]]:
    try:
        connections = process.net_connections("tcp")
    except psutil.AccessDenied:
        return _sockets_of_user(process)
    return [(one.laddr[0], one.laddr[1]) for one in connections if one.status == psutil.CONN_LISTEN]


def _sockets_of_user(process: psutil.Process) -> list[tuple[str, int]]:
    """An engine often runs as another user, whose descriptors are hidden, but whose sockets are not."""
    own_namespace = read_text("/proc/self/net/route"), read_text("/proc/self/net/if_inet6")
    if own_namespace != tuple(read_text(f"/proc/{process.pid}/net/{name}") for name in ("route", "if_inet6")):
        return []
    return _sockets_by_owner(process)


def _sockets_in_container(process: psutil.Process) -> list[tuple[str, int]]:
    """At the container's own address, which is how its host reaches it."""
    routes = read_text(f"/proc/{process.pid}/net/fib_trie") or ""
    own = [found for found in re.findall(r"(\S+)\s+/32 host LOCAL", routes) if not found.startswith("127.")]
    reachable = ((own[0] if own and at in _ANY else at, port) for at, port in _sockets_by_owner(process))
    return [(address, port) for address, port in reachable if address in own]


def _sockets_by_owner(process: psutil.Process) -> list[tuple[str, int]]:
    found = []
    for table in ("tcp", "tcp6"):
        for row in map(str.split, (read_text(f"/proc/{process.pid}/net/{table}") or "").splitlines()[1:]):
            if row[3] == _LISTEN and int(row[7]) == process.uids().effective and _may_hold(process, row[9]):
                address, _, port = row[1].partition(":")
                words = (bytes.fromhex(address[at : at + 8])[::-1] for at in range(0, len(address), 8))
                found.append((str(ipaddress.ip_address(b"".join(words))), int(port, 16)))
    return found


def _may_hold(process: psutil.Process, inode: str) -> bool:
    try:
        links = [os.path.realpath(path) for path in Path(f"/proc/{process.pid}/fd").iterdir()]
    except OSError:  # Hidden from us, so its user is all that there is to go by.
        return True
    return any(link.endswith(f"socket:[{inode}]") for link in links)


def _folder(process: psutil.Process) -> Path:
    try:
        return Path(process.cwd() or "/")
    except psutil.AccessDenied:
        return Path("/")
