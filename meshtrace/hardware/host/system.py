"""RAM, CPU and network, through psutil."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from meshtrace.hardware.source import DownError, Fields, Source


class HostSource(Source):
    name = "psutil"

    def __init__(self) -> None:
        self._interfaces: set[str] = set()
        self._link_bytes_per_s: float | None = None
        self._cpus = psutil.cpu_count()

    def open(self) -> None:
        try:
            outward = {
                name for name, addresses in psutil.net_if_addrs().items() if not _is_loopback(addresses)
            }
            speeds_mbit = {name: stats.speed for name, stats in psutil.net_if_stats().items()}
        except OSError:  # Some sandboxes refuse these calls. That costs only the network's figures.
            return
        # A packet for a container is counted again on the bridge and on the veth, so real cards come first.
        cards = {name for name in outward if Path("/sys/class/net", name, "device").exists()}
        self._interfaces = cards or outward
        self._link_bytes_per_s = sum(speeds_mbit.get(name, 0) for name in cards) * 1e6 / 8 or None

    def read(self) -> Fields:
        try:
            times, memory = psutil.cpu_times(), psutil.virtual_memory()
            # A total that falls is left out of every rate, so psutil need not correct it.
            counters = psutil.net_io_counters(pernic=True, nowrap=False) if self._interfaces else {}
        except OSError as error:
            raise DownError(str(error)) from error
        nics = [counters[name] for name in self._interfaces if name in counters]
        return {
            "cpus": self._cpus,
            "cpu_busy_s": sum(
                getattr(times, part, 0) for part in ("user", "nice", "system", "irq", "softirq")
            ),
            "cpu_steal_s": getattr(times, "steal", None),
            "ram_used_bytes": memory.total - memory.available,
            "ram_limit_bytes": memory.total,
            "network_rx_bytes": sum(nic.bytes_recv for nic in nics) if nics else None,
            "network_tx_bytes": sum(nic.bytes_sent for nic in nics) if nics else None,
            "network_link_bytes_per_s": self._link_bytes_per_s,
        }


def _is_loopback(addresses: Iterable[Any]) -> bool:
    for entry in addresses:
        try:
            if ipaddress.ip_address(entry.address).is_loopback:
                return True
        except ValueError:  # A hardware address.
            continue
    return False
