"""Chooses the few processes whose command lines must be read, since a command line may hold secrets.

Linux does not say which process holds a socket. The search goes by owner, then by name, then by descriptor.
"""

from __future__ import annotations

import ipaddress
import os
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil

from meshtrace.engines import PROGRAMS
from meshtrace.hardware.host.processes import children_of, name_of
from meshtrace.hardware.source import read_text

DOCKER_RELAY = "docker-proxy"
_ESTABLISHED, _LISTEN = "01", "0A"
# The kernel keeps 15 characters of a name, which Nix begins with a dot. Some versions of torch rename Python.
_ENGINE_NAMES = {"python", "pt_main_thread", *(one.split()[0].partition(".")[0][:14] for one in PROGRAMS)}


class Socket(NamedTuple):
    address: str
    port: int
    uid: int = 0
    inode: str = ""
    peer: tuple[str, int] | None = None  # None while it listens.


def at_ports(ports: Collection[int]) -> set[int]:
    """The processes that listen on these ports, with the engines and the forks among their children."""
    sockets = [one for one in listening_sockets("self") if one.port in ports]
    uids = {one.uid for one in sockets}
    names = {pid: _name(pid) for pid in psutil.pids() if _uid(pid) in uids} if sockets else {}
    likely = [pid for pid, name in names.items() if name == DOCKER_RELAY or _may_be_an_engine(name)]
    held = {pid: held_by(pid, sockets) for pid in likely}
    found = {pid for pid in likely if held[pid]}
    if unexplained := {one.inode for one in sockets} - {one.inode for pid in found for one in held[pid]}:
        found |= {pid for pid in names.keys() - likely if unexplained & (_socket_inodes(pid) or set())}
    children = ((child, _name(child), names[pid]) for pid in found for child in children_of(pid))
    return found | {child for child, name, parent in children if name == parent or _may_be_an_engine(name)}


def likely_engines(ignored_pids: Collection[int]) -> set[int]:
    """The processes that have an engine's name or Python's, and listen on any port, also in a container."""
    named = {pid for pid in psutil.pids() if pid not in ignored_pids and _may_be_an_engine(_name(pid))}
    if sys.platform != "linux":
        return named
    # By network namespace, each of which has a file of its own.
    tables = {_namespace("self"): listening_sockets("self")}
    found = set()
    for pid in named:
        if (namespace := _namespace(pid)) not in tables:
            tables[namespace] = listening_sockets(pid)
        if held_by(pid, tables[namespace]):
            found.add(pid)
    return found


def listening_sockets(pid: int | str) -> list[Socket]:
    """All those of a process's network namespace."""
    return [_socket(row) for row in _rows(pid, f" {_LISTEN} ")]


def open_sockets(pids: Collection[int] | None) -> list[tuple[int, Socket]]:
    """The TCP sockets of these processes, or of all, as far as they are visible. Each with its holder."""
    if pids is not None and sys.platform == "linux":  # psutil would read the whole table for each of them.
        rows = {row[9]: row for row in _rows("self")} if pids else {}
        return [
            (pid, _socket(rows[inode])) for pid in pids for inode in rows.keys() & (_socket_inodes(pid) or ())
        ]
    try:
        connections = psutil.net_connections("tcp")
    except (psutil.Error, OSError):  # macOS shows them only to root.
        return []
    return [
        (
            one.pid,
            Socket(one.laddr[0], one.laddr[1], peer=(one.raddr[0], one.raddr[1]) if one.raddr else None),
        )
        for one in connections
        if one.pid and one.laddr and (one.raddr or one.status == psutil.CONN_LISTEN)
    ]


def foreign_connections(pid: int, port: int, own_pids: Collection[int]) -> int | None:
    """How many connections to a process's port are not held by `own_pids`. Only Linux shows them."""
    if sys.platform != "linux":
        return None
    at_port = f":{port:04X}"
    sockets = [_socket(row) for row in _rows(pid, f"{at_port} ") if row[3] == _ESTABLISHED]
    clients = {(one.address, one.port): one.inode for one in sockets}
    accepted = [clients.get(one.peer) for one in sockets if one.port == port and one.peer]
    if not any(accepted):
        return len(accepted)
    own = {inode for one in own_pids for inode in _socket_inodes(one) or ()}
    return sum(inode not in own for inode in accepted)


def held_by(pid: int, sockets: Iterable[Socket]) -> list[Socket]:
    """Where the process's descriptors are hidden, its user is all that there is to go by."""
    inodes = _socket_inodes(pid)
    if inodes is None:
        uid = _uid(pid)
        return [one for one in sockets if one.uid == uid]
    return [one for one in sockets if one.inode in inodes]


def _rows(pid: int | str, containing: str = "") -> list[list[str]]:
    tables = (read_text(f"/proc/{pid}/net/{name}") or "" for name in ("tcp", "tcp6"))
    return [line.split() for table in tables for line in table.splitlines()[1:] if containing in line]


def _socket(row: list[str]) -> Socket:
    return Socket(*_address(row[1]), int(row[7]), row[9], None if row[3] == _LISTEN else _address(row[2]))


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.partition(":")
    words = (int(host[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(host), 8))
    address = ipaddress.ip_address(b"".join(words))
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)


def _namespace(pid: int | str) -> int | None:
    try:
        return os.stat(f"/proc/{pid}/net/tcp").st_ino
    except OSError:
        return None


def _socket_inodes(pid: int) -> set[str] | None:
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return None
    found = set()
    for descriptor in descriptors:
        with suppress(OSError):
            if (link := os.readlink(f"/proc/{pid}/fd/{descriptor}")).startswith("socket:["):
                found.add(link.removeprefix("socket:[").removesuffix("]"))
    return found


def _may_be_an_engine(name: str) -> bool:
    return any(part in name for part in _ENGINE_NAMES)


def _uid(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


def _name(pid: int) -> str:
    return name_of(pid).lower()
