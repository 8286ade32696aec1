"""Waiting for another card's results, or for a prefill server's KV cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from meshtrace import units
from meshtrace.diagnosis import gpu_prompt, gpu_step
from meshtrace.diagnosis.causes.unknown import UNKNOWN
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Order, Proposal, Rule
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.shares import clamp, ramp
from meshtrace.performance.step_cost import LINK_BYTES_PER_S, Link, exchanged_bytes
from meshtrace.records.verdict import Domain, Evidence

INTERCONNECT = Cause(
    "interconnect",
    "GPUs wait for each other's data",
    "The engine runs in tensor parallel, and the driver says how its cards reach each other. A card that "
    "waits counts as busy, so the seconds are the cost model's share for the exchanges over that link. On a "
    "decode server, they are the share of the queue that the engine reports as waiting for a KV transfer.",
    "Connect the cards by NVLink or peer-to-peer, or divide each layer among fewer of them.",
    "#5f3dc4",
    "a stand-in GPU driver",
    Alert("Interconnect", "`nvidia-smi topo -m` shows how the cards are connected.", only_when_slow=True),
)
_LINKS: dict[Link, tuple[Domain, str]] = {
    "nvlink": ("nvlink", "NVLink"),
    "pcie": ("pcie", "PCIe"),
    "host": ("pcie", "PCIe and the host's memory, without peer-to-peer"),
    "network": ("network", "the network"),
}
_FULL_SLOT_SHARES = (0.8, 0.95)  # A mean over the wait, in which slots change hands.


class Exchanges(Rule):
    cause = INTERCONNECT
    phases = ("prefill", "decode")
    domains = ("pcie", "nvlink", "network")
    order = Order.WORK - 2

    def claim(self, interval: PhaseInterval) -> float:
        if interval.phase == "prefill":
            return gpu_prompt.exchange(interval)
        return gpu_step.kernels(interval).exchange

    def domain(self, interval: PhaseInterval) -> Domain:
        return _LINKS[_link(interval)][0]

    def explain(self, claims: Claims) -> Finding:
        interval, device, gpu = claims.main, claims.main.device, claims.main.conditions.gpu
        assert device and gpu
        is_decode = interval.phase == "decode"
        tokens = interval.step.batch if is_decode else interval.evaluated_tokens
        size_bytes = exchanged_bytes(interval.step, device) * tokens
        spent_s = claims.largest.share * ((is_decode and interval.step_s) or interval.duration_s)
        evidence = [
            Evidence("exchange_time", spent_s, "s", "derived"),
            Evidence("exchanged_bytes", size_bytes, "By", "derived"),
        ]
        if gpu.nvlink_rx_bytes_per_s is not None:
            evidence.append(Evidence("nvlink_rx", gpu.nvlink_rx_bytes_per_s, "By/s", "measured"))
        return Finding(
            f"{device.exchanging_gpus(interval.facts)} GPUs each send {units.size(size_bytes)} "
            f"{'in every step' if is_decode else 'for the prompt'} over {_LINKS[_link(interval)][1]}, "
            f"which takes about {units.seconds(spent_s)}",
            [*evidence, *(interval.decode_evidence() if is_decode else ())],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        interval, gpu = claims.main, claims.main.conditions.gpu
        if _link(interval) == "nvlink" or gpu is None:
            return
        if gpu.link in ("pcie", "nvlink") and (change := interval.engine.peer_to_peer_again(interval.facts)):
            text = (
                "the driver says that the cards can reach each other. Test it, since on some hosts it hangs"
            )
            yield _over(claims, gpu.link, "peer_to_peer", text).by_setting(change)
        text = "Use GPUs that are connected by NVLink, in one host"
        yield _over(claims, "nvlink", "faster_interconnect", text).of_kind("hardware")


def _link(interval: PhaseInterval) -> Link:
    assert interval.device and interval.device.link
    return interval.device.link


def _over(claims: Claims, link: Link, action: str, text: str) -> Proposal:
    """The exchanges over a faster link."""
    savings: dict[int, Estimate] = {}
    for interval, share, _ in claims:
        if interval.phase == "decode" and interval.device:
            savings |= gpu_step.savings(interval, replace(interval.device, link=link))
        else:
            gone = share * (1 - LINK_BYTES_PER_S[_link(interval)] / LINK_BYTES_PER_S[link])
            savings[interval.index] = Estimate(gone, gone / 2, gone)
    return Proposal(action, text, savings, "modelled")


class KvTransfer(Rule):
    cause = INTERCONNECT
    phases = ("engine_queue",)
    domains = ("network",)
    order = Order.STALLS - 5

    def claim(self, interval: PhaseInterval) -> float:
        return _deferred_share(interval) if interval.engine.receives_kv(interval.facts) else 0

    def explain(self, claims: Claims) -> Finding:
        return Finding(
            f"this decode server waited {units.seconds(claims.seconds)} for KV blocks from a prefill server",
            [Evidence("engine_deferred", claims.main.conditions.load.deferred or 0, "{call}", "measured")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        text = "Check the link between the prefill and decode servers: without RDMA, KV blocks go over TCP"
        yield Proposal("faster_kv_transfer", text, kind="hardware")


class UnexplainedDeferral(Rule):
    """Keeps from `overload` the waits that were not for capacity, or may not have been."""

    cause = UNKNOWN
    phases = ("engine_queue",)
    domains = ("unknown",)
    order = Order.STALLS - 4

    def claim(self, interval: PhaseInterval) -> float:
        load, slots = interval.conditions.load, interval.facts.slots
        if not interval.engine.receives_kv(interval.facts):
            return _deferred_share(interval)
        if load.deferred is not None and load.waiting:
            return 0
        taken = max((load.running or 0) / slots if slots else 0, load.kv_used_share or 0)
        return interval.left * (1 - ramp(taken, *_FULL_SLOT_SHARES))

    def explain(self, claims: Claims) -> Finding:
        if claims.main.engine.receives_kv(claims.main.facts):
            return Finding("this decode server may have waited for KV blocks from a prefill server")
        return Finding("the engine held calls back, perhaps for a LoRA slot, a grammar or a KV transfer")

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield Proposal("get_evidence", "Look in the engine's log for what its waiting calls need", kind=None)


def _deferred_share(interval: PhaseInterval) -> float:
    load = interval.conditions.load
    return interval.left * clamp(load.deferred / load.waiting) if load.deferred and load.waiting else 0


RULES = (Exchanges(), KvTransfer(), UnexplainedDeferral())
