"""Says how a prompt differs from an earlier one, and how much of what follows a cache could have kept."""

from __future__ import annotations

from collections import Counter
from itertools import takewhile
from typing import NamedTuple

from meshtrace.calls.prompts.index import IndexedPrompt, Match
from meshtrace.protocols import pieces
from meshtrace.protocols.prompt_parts import Prompt, PromptPart
from meshtrace.records.prompts import KnownClient, MissReason, Place, PrefixBreak

_SHORTEST_ANSWER_CHARS = 8  # Clients write "Ok." in the model's name.
_SHORTEST_TELLING_CHARS = 32  # A shorter message, such as "Go on.", is in many conversations.
_BILLING_HEADER_CHARS = 200
_MOST = 2 / 3  # Of a text that stayed. The pieces at the seams of a change are new too.
_NEARLY_ALL = 0.9  # The same, of a text that was only put in another order.
_MODELS_ROLES = ("assistant", "call")
_PAIR = 2 * pieces.WIDTH


class PromptChange(NamedTuple):
    continues: bool  # The two prompts are of one conversation.
    repeated_chars: int  # After the difference.
    found: Match
    broken: PrefixBreak


def answers(parts: Prompt) -> list[int]:
    """Where each of the model's turns begins."""
    return [
        at
        for at, part in enumerate(parts)
        if part.role == "assistant"
        and part.chars >= _SHORTEST_ANSWER_CHARS
        and not (at and parts[at - 1].role in _MODELS_ROLES)
    ]


def head(parts: Prompt) -> Prompt:
    return tuple(takewhile(lambda part: part.role in ("system", "tools"), parts))


def extends(entry: IndexedPrompt, found: Match) -> bool:
    """Whether it only adds to the earlier prompt. A plain prompt's last piece may have grown."""
    earlier = found.earlier
    if found.is_whole:
        return True
    is_last = found.part == len(earlier.parts) - 1 < len(entry.parts) and earlier.parts[-1].role == "prompt"
    length = len(earlier.texts[-1])
    return (
        is_last and _PAIR <= found.offset >= length - pieces.WIDTH and len(entry.texts[found.part]) > length
    )


def change(entry: IndexedPrompt, found: Match) -> PromptChange | None:
    earlier, at, offset = found.earlier, found.part, found.offset
    if at >= min(len(entry.parts), len(earlier.parts)):
        return None
    part, old_part = entry.parts[at], earlier.parts[at]
    rest, old_rest = entry.pieces_from(at, offset), earlier.pieces_from(at, offset)
    lost_messages = _messages_lost(entry, found)
    slid = part.role == "prompt" and _slid(rest, old_rest)
    continues = lost_messages is not None or slid
    first = len(head(entry.parts))
    in_head = at < first
    reason: MissReason
    if slid or (not in_head and (lost_messages or 0) > 0 and old_part.pieces not in entry.texts[at:]):
        reason = "dropped"
    elif _reordered(entry, found):
        reason = "order"
    elif part.role == old_part.role and pieces.alike(rest, old_rest):
        reason = "digits"
    else:
        reason = "edited"
    # Between conversations, only what a stable start would have kept. No cache keeps a shared document.
    if continues:
        repeated = _repeated_chars(rest, old_rest)
        if reason == "dropped" and repeated < (1 - _MOST) * pieces.chars(old_rest):
            repeated = 0  # Dropping many turns at a time is the cheapest way to shorten a history.
    elif reason == "digits":
        run = takewhile(
            lambda two: pieces.alike(*two), zip(*map(pieces.split, (rest, old_rest)), strict=False)
        )
        repeated = sum(pieces.chars(new) for new, old in run if new == old)
    elif in_head and _is_one_template(part, old_part):
        repeated = _repeated_chars(b"".join(entry.texts[at:first])[offset:], old_rest)
    else:
        repeated = 0
    character = pieces.chars(part.pieces[:offset]) + (pieces.first_number(rest) if reason == "digits" else 0)
    culprit = _culprit(entry, part, old_part, reason, character)
    broken = PrefixBreak(reason, *place(entry.parts, at), character, culprit)
    return PromptChange(continues, repeated, found, broken)


def place(parts: Prompt, at: int) -> tuple[Place, int | None]:
    role, first = parts[at].role, len(head(parts))
    if role == "tools" or role == "prompt" or (role == "system" and at < first):
        return role, None
    return "message", at - first + 1


def _messages_lost(entry: IndexedPrompt, found: Match) -> int | None:
    """From before the earlier prompt's last exchange. None where this prompt does not take that up."""
    earlier, old = found.earlier, found.earlier.texts
    turns = [at for at, part in enumerate(entry.parts) if part.role in _MODELS_ROLES]
    # A reminder may follow the last message.
    last = next((at for at in reversed(range(len(old))) if earlier.parts[at].role != "system"), None)
    if not turns or last is None or found.part > last + 1:
        return None
    for at in range(turns[-1] - 1, min(found.part, last) - 1, -1):
        is_telling = entry.parts[at].chars >= _SHORTEST_TELLING_CHARS or entry.texts[at - 1] == old[last - 1]
        if entry.texts[at] == old[last] and is_telling:
            return last - at
    # A client may add context to the last message only, and move it to the next one in the next turn.
    keeps_answers = {old[at] for at in answers(earlier.parts)} <= set(entry.texts)
    if not keeps_answers or entry.texts[turns[-1]] in old or earlier.parts[last].role in _MODELS_ROLES:
        return None
    is_rewritten = found.part == last and turns[0] < last and found.offset > pieces.WIDTH
    moved_chars = _repeated_chars(entry.pieces_from(found.part), old[last])
    is_in_place = found.part == last or bool(answers(earlier.parts))
    return 0 if is_rewritten or (is_in_place and 2 * moved_chars > earlier.parts[last].chars) else None


def _slid(rest: bytes, old_rest: bytes) -> bool:
    """Whether text was taken out here, and all the rest kept and added to."""
    at = old_rest.find(rest[_PAIR : 2 * _PAIR])
    kept = old_rest[at : -pieces.WIDTH]
    return at > _PAIR + pieces.WIDTH and rest.startswith(kept, _PAIR) and len(rest) > len(kept) + 2 * _PAIR


def _reordered(entry: IndexedPrompt, found: Match) -> bool:
    new, old = entry.texts[found.part :], found.earlier.texts[found.part :]
    if new[0] in old and set(old) <= set(new):
        return True
    rest, old_rest = pieces.split(new[0][found.offset :]), pieces.split(old[0][found.offset :])
    order = _old_places(rest, old_rest)
    is_same_text = len(set(rest) & set(old_rest)) >= _MOST * len(set(rest) | set(old_rest))
    return is_same_text and bool(order) and order[0] > min(order)


def _old_places(new: list[bytes], old: list[bytes]) -> list[int]:
    places = {piece: at for at, (piece, times) in enumerate(Counter(old).items()) if times == 1}
    return [places[piece] for piece in new if piece in places]


def _is_one_template(part: PromptPart, old_part: PromptPart) -> bool:
    """Documents retrieved for two questions overlap too, but some go while the others change places."""
    order = _old_places(pieces.split(part.pieces, 2), pieces.split(old_part.pieces, 2))
    least = _MOST if order == sorted(order) or part.role == "tools" else _NEARLY_ALL
    return _repeated_chars(part.pieces, old_part.pieces) > least * part.chars


def _repeated_chars(text: bytes, old: bytes) -> int:
    """By pairs of pieces, because the same sentences in another order are nothing that a cache could keep."""
    seen = set(pieces.split(old, 2))
    held = [False, *map(seen.__contains__, pieces.split(text, 2)), False]
    lengths = text[pieces.WIDTH - 1 :: pieces.WIDTH]
    return sum(length for at, length in enumerate(lengths) if held[at] or held[at + 1])


def _culprit(
    entry: IndexedPrompt, part: PromptPart, old_part: PromptPart, reason: MissReason, character: int
) -> KnownClient | None:
    client = entry.parts[0].signature
    if part.signature == "claude_code" and character < _BILLING_HEADER_CHARS and reason == "digits":
        return "claude_code"
    if part.signature == old_part.signature == "repo_map":
        return "aider"
    if part.signature == "pruned" and client == "opencode":
        return "opencode"
    if part.role == "tools" and reason == "order" and client == "codex":
        return "codex"
    if part.signature == "cline":
        return "cline"
    return "open_webui" if old_part.signature == "webui_context" != part.signature else None
