"""Which other ports of this host lead to an engine: a relay's, a reverse proxy's or a gateway's."""

from __future__ import annotations

import ipaddress
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

import psutil

from meshtrace.discovery.ports import ANY_ADDRESS, EnginePort, own_addresses

_Address = tuple[str, int]


def relay_ports(engines: Collection[EnginePort], commands: Collection[Sequence[str]]) -> dict[int, set[int]]:
    """By each engine's process id. Only a connection that is open now is seen, so ask during a call."""
    own = own_addresses()
    found: dict[int, set[int]] = defaultdict(set)
    for port, (address, target_port) in (*_published(commands), *_connected(engines, own)):
        for engine in engines:
            on_any = engine.address in ANY_ADDRESS and _is_own(address, own)
            if engine.port == target_port and (on_any or engine.address == address):
                found[engine.pid].add(port)
    return found


def _published(commands: Collection[Sequence[str]]) -> Iterator[tuple[int, _Address]]:
    """Docker's relay runs as root, which hides its connections, but its command line says where it leads."""
    for command in commands:
        if os.path.basename(command[0]) == "docker-proxy":
            after = dict(pairwise(command))
            port, target_port = after.get("-host-port", ""), after.get("-container-port", "")
            if port.isdecimal() and target_port.isdecimal():
                yield int(port), (after.get("-container-ip", ""), int(target_port))


def _connected(engines: Collection[EnginePort], own: set[str]) -> Iterator[tuple[int, _Address]]:
    try:
        connections = psutil.net_connections("tcp")
    except (psutil.Error, OSError):  # macOS shows them only to root.
        return
    listening: dict[int, set[int]] = defaultdict(set)
    for one in connections:
        if one.pid and one.laddr and one.status == psutil.CONN_LISTEN:
            listening[one.pid].add(one.laddr[1])
    every_port = set().union(*listening.values())
    outgoing: dict[int, set[_Address]] = defaultdict(set)
    for one in connections:
        if one.pid and one.laddr and one.raddr and one.laddr[1] not in every_port:
            outgoing[one.pid].add((one.raddr[0].removeprefix("::ffff:"), one.raddr[1]))

    here = own | {engine.address for engine in engines}
    engine_ports = {engine.port for engine in engines}
    for pid, targets in outgoing.items():
        # A gateway that also reaches other hosts may have sent any one call there.
        stays_here = all(_is_own(address, here) for address, _ in targets)
        if pid != os.getpid() and stays_here and any(port in engine_ports for _, port in targets):
            # nginx's workers and socat's children serve a socket that their parent opened.
            ports = listening.get(pid) or {
                port for kin in _forks_beside(pid) for port in listening.get(kin, ())
            }
            yield from ((port, target) for port in ports for target in targets)


def _forks_beside(pid: int) -> list[int]:
    try:
        process = psutil.Process(pid)
        parent = process.parent()
        if parent is None or parent.name() != process.name() or parent.pid == os.getpid():
            return []
        # A program that its parent started anew, as Python starts Python, is no fork.
        if parent.cmdline() != process.cmdline() and not process.cmdline()[0].startswith(f"{parent.name()}:"):
            return []
        return [parent.pid, *(child.pid for child in parent.children())]
    except (psutil.Error, IndexError):
        return []


def _is_own(address: str, own: set[str]) -> bool:
    try:
        return address in own or ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
