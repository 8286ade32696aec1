"""What the agent frameworks share: a run is a request, unless one is open already."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from meshtrace import faults, probe
from meshtrace.probe import context, wrappers
from meshtrace.probe.fingerprint import fingerprint
from meshtrace.probe.foreign import UNKNOWN_TOOL
from meshtrace.probe.integrations.patches import Args, Kwargs, Wrapper
from meshtrace.probe.spans import LiveSpan

if TYPE_CHECKING:
    from meshtrace.records.timeline import Phase, SpanKind

# Each takes the instance and the arguments of the patched method.
Reader = Callable[[Any, Args, Kwargs], Any]


def run(name_of: Reader) -> Wrapper:
    """For a function, a coroutine, or a generator of either kind."""

    def wrapper(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        if probe.active is None:
            return wrapped(*args, **kwargs)
        name = _name(name_of, instance, args, kwargs)
        return wrappers.wrap(wrapped, lambda recorder: recorder.enter_run(name))(*args, **kwargs)

    return wrapper


def background_run(name_of: Reader, task_attribute: str) -> Wrapper:
    """For a function that starts the run as a task, and returns a handle at once."""

    def wrapper(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        recorder = probe.active
        span = recorder and recorder.enter_run(_name(name_of, instance, args, kwargs))
        if not recorder or not span:
            return wrapped(*args, **kwargs)
        try:
            handle = wrapped(*args, **kwargs)
        except BaseException as error:
            recorder.exit(span, error)
            raise
        _end_with(span, getattr(handle, task_attribute, None))
        return handle

    return wrapper


def retrieval(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    def start(recorder: Any) -> LiveSpan | None:
        around = recorder.current()
        in_a_tool = around is not None and around.phase == "tool"  # Then it is that tool's work.
        return None if in_a_tool else _enter("marker", "prompt_prep", type(instance).__name__)

    return wrappers.wrap(wrapped, start)(*args, **kwargs)


def tool(
    name_of: Reader,
    input_of: Reader,
    output_of: Callable[[Any], Any] = lambda result: result,
    exists: Callable[[Any, str], bool] = lambda instance, name: True,
) -> tuple[Wrapper, Wrapper]:
    """Wrappers for a function and for a coroutine. The readers leave out ids that differ for each call.

    `exists` is for a name that may come straight from the model. It is asked before the call and after it.
    """

    @faults.guarded
    def compare(span: LiveSpan, asked: tuple[Any, Args, Kwargs], result: Any) -> None:
        span.fingerprint = fingerprint((input_of(*asked),), {}, output_of(result), method=False)

    def plain(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        with _Tool(_name(name_of, instance, args, kwargs), partial(exists, instance)) as span:
            result = wrapped(*args, **kwargs)
            if span:
                compare(span, (instance, args, kwargs), result)
            return result

    async def awaited(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        with _Tool(_name(name_of, instance, args, kwargs), partial(exists, instance)) as span:
            result = await wrapped(*args, **kwargs)
            if span:
                compare(span, (instance, args, kwargs), result)
            return result

    return plain, awaited


class _Tool:
    def __init__(self, name: str, exists: Callable[[str], bool]) -> None:
        self._name, self._exists = name, exists
        around = probe.active and probe.active.current()
        is_marked = around and (around.kind, around.name) == ("tool", name)  # One call, seen twice.
        self._span = None if is_marked else _enter("tool", "tool", self._recorded_name())

    def __enter__(self) -> LiveSpan | None:
        return self._span

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._span:
            self._span.name = self._recorded_name()
            self._span.request.recorder.exit(self._span, error)

    def _recorded_name(self) -> str:
        return self._name if faults.guarded(self._exists)(self._name) else UNKNOWN_TOOL


def _enter(kind: SpanKind, phase: Phase, name: str) -> LiveSpan | None:
    span = probe.active.enter(kind, phase, name) if probe.active else None
    if span:
        span.automatic = True
    return span


def _name(name_of: Reader, instance: Any, args: Args, kwargs: Kwargs) -> str:
    name = faults.guarded(name_of)(instance, args, kwargs)
    return name if isinstance(name, str) and name else type(instance).__name__


@faults.guarded
def _end_with(span: LiveSpan, task: Any) -> None:
    context.leave(span)
    if task is None:
        faults.warn_once(
            "run handle", "this framework's runs cannot be followed, so each model call is a request"
        )
        span.finish()
        return

    @faults.guarded
    def done(_: object) -> None:
        # Not `task.exception()`, which would silence the warning about an error that nobody retrieved.
        span.outcome = "cancelled" if task.cancelled() else "accepted"
        span.finish(getattr(task, "_exception", None))

    task.add_done_callback(done)
