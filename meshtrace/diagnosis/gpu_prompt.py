"""Divides a prefill on a GPU: the exchanges between its cards, ordinary work, and what exceeds that."""

from __future__ import annotations

from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.performance import prefill_cost
from meshtrace.performance.shares import clamp, ramp
from meshtrace.performance.step_cost import step_cost, token_exchange_s

# Of the card's arithmetic. Recorded dense prefills attain 50 to 70%. A mixture's experts each get few tokens.
_ORDINARY_SHARE, _ORDINARY_SHARE_OF_A_MIXTURE = 0.5, 0.15
# Quantised kernels and small batches lose up to half of that. An unknown format hides another factor of two.
_SLOWER_THAN_ORDINARY = (2, 3)
_CALL_S = 0.03  # Tokenising, scheduling and the first token's sampling, where the engine counts them in.


def least_token_s(interval: PhaseInterval) -> float | None:
    """The time for a prompt token at the cards' specified arithmetic."""
    gpu, device = interval.conditions.gpu, interval.device
    if not (gpu and device and interval.facts.step_bytes) or gpu.partitioned:
        return None
    rate = prefill_cost.matrix_operations_per_s(gpu.name)
    return rate and prefill_cost.token_operations(interval.own_step) / rate / device.parallel_gpus


def exchange(interval: PhaseInterval) -> float:
    """The share in which the cards waited for each other. The ceiling bounds what their arithmetic took."""
    device, tokens = interval.device, interval.evaluated_tokens
    if not (device and device.link and interval.facts.step_bytes) or interval.may_hold_a_wait:
        return 0
    sending_s = tokens * token_exchange_s(interval.own_step, device)
    computing_s = max(tokens * (least_token_s(interval) or 0), step_cost(interval.own_step, device).hbm_s)
    return clamp(interval.left - computing_s / interval.duration_s, 0, sending_s / interval.duration_s)


def excess(interval: PhaseInterval) -> float:
    """The share, of those that are left, that no ordinary prefill would have needed."""
    facts, device, token_s = interval.facts, interval.device, least_token_s(interval)
    if not (token_s and device and interval.prompt_tokens) or interval.may_hold_a_wait:
        return 0
    token_s /= _ORDINARY_SHARE_OF_A_MIXTURE if facts.expert_bytes else _ORDINARY_SHARE
    token_s *= 1 if facts.bits_per_weight else 2
    reading_s = (facts.stored_bytes or 0) / device.attained_bytes_per_s
    ordinary_s = interval.evaluated_tokens * token_s + reading_s + _CALL_S
    slower = interval.duration_s * interval.left / ordinary_s
    return interval.left * (1 - 1 / slower) * ramp(slower, *_SLOWER_THAN_ORDINARY) if slower > 1 else 0
