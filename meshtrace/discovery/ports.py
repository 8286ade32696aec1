"""Finds the engine, if any, that listens on a port of this host."""

from __future__ import annotations

import ipaddress
import os
import re
import socket
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from meshtrace.discovery import listeners
from meshtrace.engines import of_command
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.hardware.host.processes import children_of
from meshtrace.hardware.source import read_text

ANY_ADDRESS = ("0.0.0.0", "::")

Commands = Mapping[int, tuple[str, ...]]  # By process id.


@dataclass(frozen=True)
class EnginePort:
    engine: Engine
    pid: int
    address: str
    port: int
    folder: Path
    command: tuple[str, ...] = field(default=(), repr=False)
    in_container: bool = False
    router_pid: int | None = None  # Its parent, where that is an engine that starts one for each model.

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "127.0.0.1"}.get(self.address, self.address)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def metadata(self, url: str, api_key: str | None) -> Metadata:
        try:
            environment = psutil.Process(self.pid).environ()
        except (psutil.Error, OSError):
            environment = {}
        wanted = {
            name: environment[name]
            for name in ("OMP_NUM_THREADS", *self.engine.variables)
            if name in environment
        }
        router = commands([self.router_pid]).get(self.router_pid, ()) if self.router_pid else ()
        return Metadata(url, self.resolve, self.command, api_key, wanted, self._child_commands, router)

    def _child_commands(self) -> list[tuple[str, ...]]:
        return list(commands(children_of(self.pid)).values())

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
    return not own_addresses().isdisjoint(addresses)


def own_addresses() -> set[str]:
    try:
        return {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    except OSError:
        return set()


def find(
    addresses: Collection[str], port: int, among: Iterable[EnginePort] | None = None
) -> EnginePort | None:
    for one in engine_ports() if among is None else among:
        reached = one.address in addresses or not {one.address, *addresses}.isdisjoint(ANY_ADDRESS)
        if one.port == port and reached:
            return one
    return None


def commands(pids: Iterable[int] | None = None) -> Commands:
    """Without `pids`, of every process: that is only for a command that was asked to survey the host."""
    found = {}
    for pid in psutil.pids() if pids is None else pids:
        try:
            process = psutil.Process(pid)
            found[pid] = tuple(process.cmdline() or [process.name()])
        except (psutil.Error, OSError):
            continue
    return found


def engine_ports(known: Commands | None = None, *, in_containers: bool = False) -> list[EnginePort]:
    """The sockets on which engines listen; by default, only in our network namespace."""
    known = commands() if known is None else known
    engines = {pid: engine for pid, command in known.items() if (engine := of_command(command))}
    found = []
    for pid, engine in engines.items():
        try:
            parent = engines.get(parent_pid := psutil.Process(pid).ppid())
            # An engine's runners and forked workers are parts of it. A router's children are engines.
            if parent and (
                parent is not engine or engine.loads_in_a_child or known[parent_pid] == known[pid]
            ):
                continue
            here = _sockets(pid)
            router_pid = parent_pid if parent else None
            for address, port in here or (_sockets_in_container(pid) if in_containers else []):
                found.append(
                    EnginePort(engine, pid, address, port, _folder(pid), known[pid], not here, router_pid)
                )
        except psutil.Error:
            continue
    return found


def main_ports(sockets: Iterable[EnginePort]) -> list[EnginePort]:
    """One for each process: the port on its command line, else its lowest. vLLM's workers use others."""

    def rank(one: EnginePort) -> tuple[bool, int, bool]:
        named = any(word.rpartition("=")[2] == str(one.port) for word in one.command)
        return not named, one.port, ":" in one.address

    return list({one.pid: one for one in sorted(sockets, key=rank, reverse=True)}.values())


def _sockets(pid: int) -> list[tuple[str, int]]:
    try:
        connections = psutil.Process(pid).net_connections("tcp")
    except psutil.AccessDenied:
        return _sockets_by_owner(pid) if _shares_our_network(pid) else []
    return [(one.laddr[0], one.laddr[1]) for one in connections if one.status == psutil.CONN_LISTEN]


def _shares_our_network(pid: int) -> bool:
    tables = ("route", "if_inet6")
    return all(read_text(f"/proc/self/net/{one}") == read_text(f"/proc/{pid}/net/{one}") for one in tables)


def _sockets_in_container(pid: int) -> list[tuple[str, int]]:
    """At the container's own address, which is how its host reaches it."""
    routes = read_text(f"/proc/{pid}/net/fib_trie") or ""
    own = [found for found in re.findall(r"(\S+)\s+/32 host LOCAL", routes) if not found.startswith("127.")]
    reachable = ((own[0] if own and at in ANY_ADDRESS else at, port) for at, port in _sockets_by_owner(pid))
    return [(address, port) for address, port in reachable if address in own]


def _sockets_by_owner(pid: int) -> list[tuple[str, int]]:
    """An engine often runs as another user, whose descriptors are hidden, but whose sockets are not."""
    return [(one.address, one.port) for one in listeners.held_by(pid, listeners.listening_sockets(pid))]


def _folder(pid: int) -> Path:
    try:
        return Path(psutil.Process(pid).cwd() or "/")
    except psutil.AccessDenied:
        return Path("/")
