"""A cold start pays the network, then the disk and the CPU, then PCIe."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis import tuning, waits
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Order, Proposal, Rule
from meshtrace.records.model import SettingChange
from meshtrace.records.verdict import Evidence


def _keep_loaded(claims: Claims) -> Proposal:
    main = claims.main
    kept_s = main.engine.keep_alive_s(main.served)
    if not _expired(main) and (room := _room_for_models(claims)):
        return room
    # A load that came sooner than the keep-alive had another reason, such as the engine's start.
    idle_s = main.call.idle_s if main.call and main.call.idle_s is not None else main.facts.engine_age_s
    too_soon = bool(kept_s) and idle_s is not None and idle_s <= (kept_s or 0)
    if not too_soon and (change := main.change("keep_loaded")):
        reason = "the engine unloads an idle model" if kept_s is None else tuning.unloading(kept_s)
        # Unless it was seen to expire, this may be the first load since the engine started.
        return claims.removal("keep_loaded", reason, "measured" if _expired(main) else "modelled").by_setting(
            change
        )
    return claims.removal("keep_loaded", "Load the model before the first request, and keep it loaded")


def _expired(interval: PhaseInterval) -> bool:
    return bool(interval.call and waits.outlasted_keep_alive(interval.call, interval.served))


def _room_for_models(claims: Claims) -> Proposal | None:
    call = claims.main.call
    if call is None:
        return None
    calls = (span.call for span in claims.main.timeline.spans if span.call)
    models = max(len({one.model for one in calls if one.endpoint == call.endpoint}), call.rivals + 1)
    change = claims.main.change("loaded_models", models)
    # The engine also unloads a model for lack of memory, so the gain is not certain.
    reason = f"{models} models take turns, and each unloads another"
    return claims.removal("room_for_models", reason, "modelled").by_setting(change) if change else None


class Download(Rule):
    cause = Cause(
        "download",
        "the model is downloaded during the request",
        "A pull or a hub download was seen, or the host received as many bytes as a model has during a load.",
        "Keep the model's files on the host, in the image or on a volume.",
        "#5f3dc4",
        "real engines",
    )
    phases = ("model_load",)
    domains = ("network",)
    order = Order.AVOIDABLE

    def claim(self, interval: PhaseInterval) -> float:
        if interval.span.kind == "download":
            return 1
        traffic = interval.conditions.download
        seen_apart = traffic and any(span.kind == "download" for span in interval.timeline.spans)
        return traffic.share if traffic and not seen_apart else 0

    def explain(self, claims: Claims) -> Finding:
        span, traffic = claims.main.span, claims.main.conditions.download
        seen = span.kind == "download"
        rate = (span.size_bytes or 0) / claims.main.duration_s if seen else traffic and traffic.bytes_per_s
        evidence = [Evidence("download_time", claims.seconds, "s", "measured" if seen else "derived")]
        if not rate:
            return Finding("the model was downloaded", evidence)
        return Finding(
            f"{units.size(rate * claims.seconds)} were downloaded at {units.rate(rate)}",
            [*evidence, Evidence("network_rx", rate, "By/s", "measured")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield claims.removal("local_model", "Keep the model's files on the host, in the image or on a volume")


class Reload(Rule):
    cause = Cause(
        "reload",
        "the model is loaded again and again",
        "The model had served a call within five minutes, and within its keep-alive. Either the call changed "
        "a load option, such as the context size, or another model was loaded in between.",
        "Use one context size for every call, and make room for each model.",
        "#9c36b5",
        "real engines",
        Alert("Reloads", "The trace says whether changed options or another model forced the load."),
    )
    phases = ("model_load",)
    order = Order.AVOIDABLE + 1

    def claim(self, interval: PhaseInterval) -> float:
        return bool(interval.call and interval.call.reloaded_by) and not _expired(interval)

    def explain(self, claims: Claims) -> Finding:
        why = "another model had taken its place"
        if _by_options(claims):
            why = f"{' and '.join(_changed_options(claims.main)) or 'its load options'} changed"
        return Finding(
            f"the model was loaded again, in {units.seconds(claims.seconds)}, because {why}",
            [Evidence("load_time", claims.seconds, "s", "measured")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        if not _by_options(claims):
            text = "Give the engine enough memory for all of its models at once, or use fewer models"
            yield _room_for_models(claims) or claims.removal("room_for_models", text).of_kind("hardware")
        elif change := next(filter(None, (_as_before(claim.interval) for claim in claims)), None):
            reason = f"another call uses {change.proposed}, and each change reloads the model"
            yield claims.removal("same_load_options", reason).by_setting(change)
        else:
            names = " and ".join(_changed_options(claims.main)) or "load options"
            yield claims.removal("same_load_options", f"Send the same {names} in every call to this model")


def _changed_options(interval: PhaseInterval) -> list[str]:
    return list(interval.call.options_before) if interval.call else []


def _as_before(interval: PhaseInterval) -> SettingChange | None:
    """Only to a larger value: a smaller context would cut this call's prompt."""
    if interval.call is None or len(interval.call.options_before) != 1:
        return None
    ((name, before),) = interval.call.options_before.items()
    now = interval.call.options.get(name)
    if not before.isdigit() or not (now is None or (now.isdigit() and int(before) > int(now))):
        return None
    if name != "num_ctx":
        return SettingChange(name, now, before) if interval.call.protocol in (None, "ollama") else None
    needed = max(interval.prompt_tokens + interval.answer_tokens + 1, interval.served.context_tokens or 0)
    return interval.change("exact_context", int(before)) if int(before) >= needed else None


def _by_options(claims: Claims) -> bool:
    return bool(claims.main.call and claims.main.call.reloaded_by == "options")


class Upload(Rule):
    cause = Cause(
        "upload",
        "the weights are being copied to the GPU",
        "PCIe traffic into the engine's GPU during a load. The seconds are those in which the link was busy.",
        "Keep the model loaded.",
        "#7950f2",
        "a stand-in GPU driver",
    )
    phases = ("model_load",)
    domains = ("pcie",)

    def claim(self, interval: PhaseInterval) -> float:
        return interval.conditions.upload.share if interval.conditions.upload else 0

    def explain(self, claims: Claims) -> Finding:
        rate = claims.main.conditions.upload.bytes_per_s if claims.main.conditions.upload else 0
        return Finding(
            f"{units.size(rate * claims.seconds)} went to the GPU at {units.rate(rate)}",
            [
                Evidence("upload_time", claims.seconds, "s", "derived"),
                Evidence("pcie_rx", rate, "By/s", "measured"),
            ],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield _keep_loaded(claims)


class ColdLoad(Rule):
    cause = Cause(
        "cold_load",
        "requests find the model unloaded",
        "The engine reported a load, or the app marked one. The seconds are those that went neither to the "
        "network nor to PCIe. An engine that reports a little loading on every call must report 0.4 s, "
        "or start a process.",
        "Keep the model loaded.",
        "#be4bdb",
        "real engines",
        Alert("ColdLoads", "Requests come less often than the engine's keep-alive, or it keeps restarting."),
    )
    phases = ("model_load",)
    order = Order.WORK + 1

    def claim(self, interval: PhaseInterval) -> float:
        return interval.left

    def explain(self, claims: Claims) -> Finding:
        evidence = [Evidence("load_time", claims.seconds, "s", "derived")]
        return Finding(f"loading the model took {units.seconds(claims.seconds)}", evidence)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield _keep_loaded(claims)


RULES = (Download(), Reload(), Upload(), ColdLoad())
