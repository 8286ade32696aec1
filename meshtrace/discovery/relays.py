"""Which other ports of this host lead to an engine: a relay's, a reverse proxy's or a gateway's."""

from __future__ import annotations

import ipaddress
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

import psutil

from meshtrace.discovery.listeners import DOCKER_RELAY, Socket, open_sockets
from meshtrace.discovery.ports import ANY_ADDRESS, Commands, EnginePort, own_addresses
from meshtrace.hardware.host.processes import children_of

_Address = tuple[str, int]


def relay_ports(
    engines: Collection[EnginePort],
    commands: Commands,
    ignored_pids: Collection[int],
    among: Collection[int] | None,
) -> dict[int, set[int]]:
    """By each engine's process id. Only a connection that is open now is seen, so ask during a call.

    `among` has the processes whose connections may be read. With None, all are.
    """
    own = own_addresses()
    connected = _connected(open_sockets(among), engines, own, ignored_pids)
    found: dict[int, set[int]] = defaultdict(set)
    for port, (address, target_port) in (*_published(commands.values()), *connected):
        for engine in engines:
            on_any = engine.address in ANY_ADDRESS and _is_own(address, own)
            if engine.port == target_port and (on_any or engine.address == address):
                found[engine.pid].add(port)
    return found


def _published(commands: Collection[Sequence[str]]) -> Iterator[tuple[int, _Address]]:
    """Docker's relay runs as root, which hides its connections, but its command line says where it leads."""
    for command in commands:
        if os.path.basename(command[0]) == DOCKER_RELAY:
            after = dict(pairwise(command))
            port, target_port = after.get("-host-port", ""), after.get("-container-port", "")
            if port.isdecimal() and target_port.isdecimal():
                yield int(port), (after.get("-container-ip", ""), int(target_port))


def _connected(
    connections: list[tuple[int, Socket]],
    engines: Collection[EnginePort],
    own: set[str],
    ignored_pids: Collection[int],
) -> Iterator[tuple[int, _Address]]:
    listening: dict[int, set[int]] = defaultdict(set)
    for pid, one in connections:
        if one.peer is None:
            listening[pid].add(one.port)
    every_port = set().union(*listening.values())
    outgoing: dict[int, set[_Address]] = defaultdict(set)
    for pid, one in connections:
        if one.peer and one.port not in every_port:
            outgoing[pid].add((one.peer[0].removeprefix("::ffff:"), one.peer[1]))

    here = own | {engine.address for engine in engines}
    engine_ports = {engine.port for engine in engines}
    for pid, targets in outgoing.items():
        # A gateway that also reaches other hosts may have sent any one call there.
        stays_here = all(_is_own(address, here) for address, _ in targets)
        if pid not in ignored_pids and stays_here and any(port in engine_ports for _, port in targets):
            # nginx's workers and socat's children serve a socket that their parent opened.
            ports = listening.get(pid) or {
                port for kin in _forks_beside(pid, ignored_pids) for port in listening.get(kin, ())
            }
            yield from ((port, target) for port in ports for target in targets)


def _forks_beside(pid: int, ignored_pids: Collection[int]) -> list[int]:
    try:
        process = psutil.Process(pid)
        parent = process.parent()
        if parent is None or parent.name() != process.name() or parent.pid in ignored_pids:
            return []
        # A program that its parent started anew, as Python starts Python, is no fork.
        if parent.cmdline() != process.cmdline() and not process.cmdline()[0].startswith(f"{parent.name()}:"):
            return []
        return [parent.pid, *children_of(parent.pid)]
    except (psutil.Error, IndexError):
        return []


def _is_own(address: str, own: set[str]) -> bool:
    try:
        return address in own or ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
