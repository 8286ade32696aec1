"""Tells when something between the engine and the app held a stream's tokens back."""

from __future__ import annotations

from meshtrace.calls.response import Response
from meshtrace.engines.observed import Observed
from meshtrace.units import NS_PER_S

_LEAST_DELAY_S = 0.25  # A reader notices it, and a busy client's scheduler hardly causes it.
# Engines and networks send a few tokens together. A proxy's buffer of 4 KiB holds about twenty.
_FEWEST_FRAMES_IN_A_BURST = 8
_FEWEST_FRAMES_IN_A_WHOLE_STREAM = 32  # A fast hosted model may send fewer in one flight of packets.
_LONGEST_PARSE_S = 0.002  # Of one frame. A slower reader finds tokens waiting with no buffer on the way.


def held_back_s(seen: Observed, response: Response) -> float | None:
    """By about how much the first token came late. None where it came in time, or nothing shows."""
    reply, frames = seen.reply, seen.token_frames
    if seen.first_token_ns is None or frames < _FEWEST_FRAMES_IN_A_BURST:
        return None
    # To the call's end, and not to its last token: a slow reader can only lengthen that.
    receiving_s = (seen.end_ns - seen.first_token_ns) / NS_PER_S
    first_s = (seen.first_token_ns - seen.start_ns) / NS_PER_S
    if reply.decode_s is not None and reply.output_tokens and seen.sequences == 1:
        # Tokens that the engine itself keeps back, such as hidden reasoning, have no frame.
        late_s = reply.decode_s * min(frames / reply.output_tokens, 1) - receiving_s
        # Figures longer than the call itself are some other call's, replayed by a cache.
        return late_s if _LEAST_DELAY_S <= late_s <= first_s else None
    waits, waited_s = response.rhythm.waits, response.rhythm.waited_ns / NS_PER_S
    fewest = _FEWEST_FRAMES_IN_A_BURST * (waits + 1) if waits else _FEWEST_FRAMES_IN_A_WHOLE_STREAM
    if frames < fewest * seen.sequences or receiving_s - waited_s > _LONGEST_PARSE_S * frames:
        return None
    late_s = min(waited_s / waits, first_s) if waits else first_s
    return late_s if late_s >= _LEAST_DELAY_S else None
