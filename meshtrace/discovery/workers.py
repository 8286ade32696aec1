"""The app's worker processes. One is read, from outside, only once an engine inside it has been called."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from meshtrace.discovery.local_host import LocalHost
from meshtrace.records.hardware import Readings
from meshtrace.records.timeline import IN_PROCESS


class Workers:
    """Process ids are as this process sees them."""

    def __init__(self, local: LocalHost) -> None:
        self._local = local
        self._environments: dict[int, Mapping[str, str]] = {}

    def joined(self, pid: int, environment: Mapping[str, str]) -> None:
        """CUDA's variables in the environment say which GPU the worker calls "cuda:0"."""
        self._environments[pid] = environment
        self._local.app_pids = frozenset(self._environments)

    def left(self, pid: int) -> None:
        """Call it after the worker's last request has had its readings."""
        self._environments.pop(pid, None)
        self._local.app_pids = frozenset(self._environments)
        self._local.processes.forget(_key(pid))

    def engine_called(self, pid: int) -> None:
        """Call it as an in-process call, or a model_load, prefill or decode marker, begins. It is cheap."""
        if pid in self._environments and not self._local.processes.is_watched(_key(pid)):
            # Without its children, which are tools, other workers, or the analyser.
            self._local.processes.watch(_key(pid), pid, children=False)
            self._local.sampler.sample_soon()

    def readings(self, pid: int, start_ns: int, end_ns: int) -> Readings:
        """The host's samples, with the worker as their engine."""
        return self._local.readings(_key(pid), start_ns, end_ns)

    def numbered_for(self, pid: int, readings: Readings) -> Readings:
        """This host's readings, with the GPUs numbered as CUDA numbers them in the worker."""
        if not any(sample.gpus for sample in readings.samples):
            return readings
        indexes = self._local.cuda_indexes(self._environments.get(pid, {}))
        if all(gpu.cuda_index == indexes.get(gpu.uuid) for gpu in readings.samples[-1].gpus):
            return readings
        samples = (
            replace(one, gpus=tuple(replace(gpu, cuda_index=indexes.get(gpu.uuid)) for gpu in one.gpus))
            for one in readings.samples
        )
        return replace(readings, samples=tuple(samples))


def _key(pid: int) -> str:
    return f"{IN_PROCESS}:{pid}"
