"""The engine evaluated prompt text that it, or another replica, had evaluated before."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis.causes.prefill import describe
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Alert, Cause, Claim, Claims, Finding, Order, Proposal, Rule
from meshtrace.engines.options import COMPLETE
from meshtrace.performance.shares import clamp
from meshtrace.records.model import SettingChange
from meshtrace.records.prompts import PromptReuse
from meshtrace.records.verdict import ActionKind, Evidence

_PLACES = {"system": "the system prompt", "tools": "the tools", "prompt": "the prompt"}
# For each reason, what happened and what to do.
_BREAKS = {
    "digits": ("digits changed in {place}{at}", "Move the time or id that changes to the end of the prompt"),
    "order": ("the order changed in {place}{at}", "Keep {part} in the same order in every call"),
    "edited": (
        "the text changed in {place}{at}",
        "Keep {part} the same in every call, and put what changes at the end of the prompt",
    ),
    "dropped": (
        "earlier turns were dropped from {place} on",
        "Drop old turns less often, and many at a time",
    ),
    "truncated": (
        "the engine dropped earlier turns to fit its context",
        "Drop old turns in the app, many at a time, so that the history fits the context",
    ),
    "reasoning": (
        "the chat template left out the earlier reasoning, from {place} on",
        "Stop sending reasoning back, or use a chat template that keeps it in earlier turns",
    ),
    "moved": (
        "the conversation's earlier turns went to another replica",
        "Send all turns of a conversation to one replica, with session affinity or a prefix-aware router",
    ),
}
# What each client does, and its own switch where it has one.
_CULPRITS = {
    "claude_code": (
        "Claude Code changes a billing header at the start of its system prompt",
        SettingChange("CLAUDE_CODE_ATTRIBUTION_HEADER", None, "0"),
    ),
    "aider": (
        "aider ranks its repo map anew for each message",
        SettingChange("--map-refresh", None, "files"),
    ),
    "opencode": ("OpenCode clears old tool results", SettingChange("OPENCODE_DISABLE_PRUNE", None, "true")),
    "open_webui": (
        "Open WebUI moves its documents to the newest message",
        SettingChange("RAG_SYSTEM_CONTEXT", None, "true"),
    ),
    "codex": ("Update Codex, which has sorted its MCP tools since August 2025", None),
    "cline": (
        "Start a new Cline task sooner, since Cline rewrites old file reads as its context fills",
        None,
    ),
}
_NO_REUSE = PromptReuse(0, 0)


def _reuse(interval: PhaseInterval) -> PromptReuse:
    return (interval.call and interval.call.reuse) or _NO_REUSE


def _words(interval: PhaseInterval) -> tuple[str, str]:
    """What broke the prefix, and the fix."""
    broken = _reuse(interval).broken
    if broken is None or broken.reason not in _BREAKS:  # In a journal of another release.
        return (
            "the start of the prompt changed",
            "Keep the start of the prompt the same, and put what changes last",
        )
    part = _PLACES.get(broken.place or "prompt", "earlier messages")
    place = f"message {broken.message}" if broken.message else part
    part = "the opening text" if broken.place == "prompt" else part
    at = "" if broken.character is None else f", at about character {broken.character:,}"
    at = ", at the start" if broken.character == 0 else at
    what, fix = _BREAKS[broken.reason]
    what = what.format(place=place, at=at)
    return what, f"{fix.format(part=part)}: {what}"


def _eviction(interval: PhaseInterval) -> str:
    if interval.engine.is_off("prefix_cache", interval.served):
        return "the prompt cache is switched off"
    if others := _reuse(interval).other_conversations:
        return f"{units.plural(others, 'other conversation')} pushed them out of the cache"
    why = "the engine had not kept them" + (", though no other conversation was seen" if others == 0 else "")
    if interval.facts.state_bytes or any(group.window_tokens for group in interval.facts.kv):
        why += "; a sliding window or a recurrent state cannot always go back to an earlier token"
    return why


class PrefixCacheMiss(Rule):
    cause = Cause(
        "prefix_cache_miss",
        "prefill evaluates the same prompt text again",
        "The prompt repeats an earlier one, by hashes of its sentences, and the engine's count or its speed "
        "shows that the text was not cached. The seconds are those tokens' share of prefill.",
        "Keep the start of the prompt the same, and give the engine room for every active conversation.",
        "#fab005",
        "real engines",
        Alert("CacheMisses", "The trace says where and how the prompt changed, or what pushed it out."),
    )
    phases = ("prefill",)
    order = Order.AVOIDABLE

    def claim(self, interval: PhaseInterval) -> float:
        if interval.may_hold_a_wait or not interval.evaluated_tokens:
            return 0
        return interval.left * clamp(interval.cache.missed / interval.evaluated_tokens)

    def subject(self, interval: PhaseInterval) -> tuple[tuple[str, str], str]:
        return interval.model, interval.cache.reason

    def explain(self, claims: Claims) -> Finding:
        main = claims.main
        tokens = sum(claim.interval.prompt_tokens for claim in claims)
        missed = sum(claim.interval.cache.missed for claim in claims)
        why = _eviction(main) if main.cache.reason == "evicted" else _words(main)[0]
        return Finding(
            f"{missed:,.0f} of {tokens:,} tokens were evaluated again: {why}",
            [*describe(claims).evidence, Evidence("repeated_tokens", round(missed), "{token}", "derived")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        cache, claims = claims.main.cache, _with_their_throttling(claims)
        if cache.broken:
            yield _mend(claims, cache.broken / cache.missed)
        if cache.evicted and (proposal := _keep(claims, cache.evicted / cache.missed)):
            yield proposal


def _with_their_throttling(claims: Claims) -> Claims:
    """Work that is avoided is not throttled either. Other calls' work takes as long as before."""

    def throttled(claim: Claim) -> float:
        interval = claim.interval
        return min(claim.share * (1 - interval.stalled - interval.batched) / (1 - interval.disturbed), 1)

    return Claims(claim._replace(share=throttled(claim)) for claim in claims)


def _mend(claims: Claims, fraction: float) -> Proposal:
    main, reuse = claims.main, _reuse(claims.main)
    text, change = _words(main)[1], None
    if reuse.broken and reuse.broken.culprit in _CULPRITS:
        text, change = _CULPRITS[reuse.broken.culprit]
    elif main.cache.broken_by == "truncated" and (sent := reuse.sent_tokens):
        change = main.change("context", sent + main.answer_tokens)
        text = f"the history has about {sent:,} tokens, so the engine drops earlier turns" if change else text
    action = {"truncated": "context", "moved": "session_affinity"}.get(main.cache.broken_by, "stable_prefix")
    proposal = claims.removal(action, text, fraction=fraction)
    if change:
        return proposal.by_setting(change)
    return proposal.of_kind("tradeoff" if main.cache.broken_by == "reasoning" else "code")


def _keep(claims: Claims, fraction: float) -> Proposal | None:
    main, reuse = claims.main, _reuse(claims.main)
    why = _eviction(main).replace("them", "the prompt")
    is_off = main.engine.is_off("prefix_cache", main.served)
    if not (is_off or reuse.other_conversations):  # It may have restarted, or have callers we do not see.
        return None
    if change := main.change("prefix_cache", reuse.active_tokens or main.prompt_tokens):
        why += "" if is_off else ". Check first that the engine has that much memory to spare"
        return claims.removal("prefix_cache", why, fraction=fraction).by_setting(change)
    if not reuse.other_conversations:
        return None
    kind: ActionKind = "hardware"
    if main.engine.serves_in_turn:
        text, kind = "Serve the model with llama-server or vLLM, which cache many conversations", "tradeoff"
    elif main.engine.claims_memory_at_start or COMPLETE not in main.served.settings:
        text = "Give the prompt cache more memory, or share the conversations among more replicas"
    else:  # Its cache has room for them all.
        return None
    return claims.removal("prefix_cache", f"{text}: {why}", fraction=fraction).of_kind(kind)


RULES = (PrefixCacheMiss(),)
