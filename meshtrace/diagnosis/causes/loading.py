"""A cold start pays the network, then the disk and the CPU, then PCIe."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Proposal, Rule, Turn
from meshtrace.diagnosis.stretch import Stretch
from meshtrace.records.verdict import Evidence


def _keep_loaded(claims: Claims) -> Proposal:
    return claims.removal("keep_loaded", f"Keep the model loaded{claims.main.setting('keep_loaded')}")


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
    turn = Turn.AVOIDABLE

    def claim(self, stretch: Stretch) -> float:
        if stretch.span.kind == "download":
            return 1
        traffic = stretch.conditions.download
        seen_apart = traffic and any(span.kind == "download" for span in stretch.timeline.spans)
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
        "The model had served a call within five minutes. Either the call changed a load option, such as "
        "the context size, or another model was loaded in between.",
        "Use one context size for every call, and make room for each model.",
        "#9c36b5",
        "real engines",
        Alert("Reloads", "The trace says whether changed options or another model forced the load."),
    )
    phases = ("model_load",)
    turn = Turn.AVOIDABLE + 1

    def claim(self, stretch: Stretch) -> float:
        return bool(stretch.call and stretch.call.reloaded_by)

    def explain(self, claims: Claims) -> Finding:
        why = "its load options changed" if _by_options(claims) else "another model had taken its place"
        return Finding(
            f"the model was loaded again, in {units.seconds(claims.seconds)}, because {why}",
            [Evidence("load_time", claims.seconds, "s", "measured")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        if _by_options(claims):
            text = f"Use the same context size and load options in every call{claims.main.setting('context')}"
            yield claims.removal("same_load_options", text)
        else:
            text = f"Make room for both models, or use only one{claims.main.setting('loaded_models')}"
            yield claims.removal("room_for_models", text)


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

    def claim(self, stretch: Stretch) -> float:
        return stretch.conditions.upload.share if stretch.conditions.upload else 0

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
    turn = Turn.WORK + 1

    def claim(self, stretch: Stretch) -> float:
        return stretch.left

    def explain(self, claims: Claims) -> Finding:
        evidence = [Evidence("load_time", claims.seconds, "s", "derived")]
        return Finding(f"loading the model took {units.seconds(claims.seconds)}", evidence)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield _keep_loaded(claims)


RULES = (Download(), Reload(), Upload(), ColdLoad())
