"""The words that the terminal and the page share."""

from __future__ import annotations

from typing import Any

from meshtrace import units

DOMAINS = {"hbm": "HBM", "pcie": "PCIe", "dram": "DRAM", "network": "Network"}
LATENCIES = {
    "all_attempts": "All attempts",
    "accepted": "Accepted",
    "first_useful": "First useful content",
    "cold": "Cold (paid a load)",
    "warm": "Warm",
}
MEANINGS = {
    "saturated": "memory delivers the weights as fast as it can",
    "inefficient_kernels": "the GPU is busy, yet far below its bandwidth",
    "host_overhead": "the GPU idles between small launches",
    "weights_not_resident": "the weights cross the bus for every token",
    "partial_offload": "some layers run on the CPU",
    "compute": "arithmetic sets the pace, not memory",
    "gpu_throttled": "the GPU's clock is held down",
    "cpu_contention": "the engine waits for a core",
    "cpu_quota": "the engine is held to a CPU limit",
    "paging": "weights are read back from disk",
    "prefix_cache_miss": "the same prompt text is evaluated again",
    "kv_preemption": "the engine evicts sequences for lack of memory",
    "download": "the model is fetched during the request",
    "upload": "the weights are filling the GPU",
    "cold_load": "the model has to be loaded first",
    "reload": "the model is loaded again and again",
    "overload": "there is more work than slots",
    "slow_tool": "one tool is slow",
    "redundant_calls": "the same tool call is repeated",
    "app_code": "it is the app's own code",
    "unknown": "the evidence for a cause is missing",
}


def verdict(found: dict[str, Any]) -> str:
    domain = DOMAINS.get(found["domain"])
    where = f" in {domain.replace('Network', 'the network')}" if domain else ""
    return f"{found['phase']}{where}: {'cause unknown' if found['cause'] == 'unknown' else found['cause']}"


def meaning(found: dict[str, Any]) -> str:
    return MEANINGS.get(found["cause"], "")


def outcomes(agent: dict[str, Any]) -> str:
    return ", ".join(
        f"{one['count']:,} {name} ({percent(one['share'])})" for name, one in agent["outcomes"].items()
    )


def period(agent: dict[str, Any]) -> str:
    if not agent["from"]:
        return ""
    start, end = (agent[key][:16].replace("T", " ") for key in ("from", "to"))
    return f"{start} UTC" if start == end else f"{start} to {end[11:] if start[:10] == end[:10] else end} UTC"


def percent(share: float) -> str:
    """Never 0% for something, or 100% for less than all."""
    if 0 < share < 0.001 or 0.999 < share < 0.99999:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 0.99999 else f"{share:.0%}"


def small_samples(agent: dict[str, Any]) -> str:
    """One note for all the rows of the latency table that need one."""
    thin = sorted({one["n"] for one in agent["latency_s"].values() if one and "note" in one})
    if not thin:
        return ""
    return "* The sample is too small (p95 needs 20 requests, p99 needs 100), so this is just the slowest."


def figure(value: float, unit: str) -> str:
    """A piece of evidence, in the unit that the journal gives for it."""
    known = {"By/s": units.rate, "By": units.size, "s": units.seconds, "1": percent}
    if unit in known:
        return known[unit](value)
    plural = "" if units.number(value) == "1" else "s"
    return f"{units.number(value)} {unit.replace('{', '').replace('}', plural)}"
