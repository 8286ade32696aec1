"""WSGI: a request lasts until its response has been iterated to the end, or closed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from meshtrace import probe

if TYPE_CHECKING:
    from meshtrace.probe.integrations.servers.served import ServedRequest

App = Callable[[Any, Any], Iterable[bytes]]


class WSGIMiddleware:
    """Makes a request of each HTTP request to a route that calls a model.

    Flask, Django and anything under gunicorn get this from `init()`, without it.
    """

    def __init__(self, app: App) -> None:
        self.app = app

    def __call__(self, environ: Any, start_response: Any) -> Iterable[bytes]:
        if probe.active is None:
            return self.app(environ, start_response)
        from meshtrace.probe.integrations.servers import served as serving

        served = (
            None if serving.current() else serving.begin(environ.get("REQUEST_METHOD", ""), _headers(environ))
        )
        if served is None:
            return self.app(environ, start_response)

        def note_status(status: str, *rest: Any, **named: Any) -> Any:
            served.status = int(status[:3]) if isinstance(status, str) and status[:3].isdecimal() else 0
            return start_response(status, *rest, **named)

        inside = _CurrentRequest(served)
        with inside:
            body = self.app(environ, note_status)
        file_wrapper = environ.get("wsgi.file_wrapper")
        # A server looks at the class of a list or of a file, to set its length or to use sendfile.
        if isinstance(body, list | tuple) or (
            isinstance(file_wrapper, type) and isinstance(body, file_wrapper)
        ):
            served.finish()
            return body
        return (_SizedBody if hasattr(type(body), "__len__") else _Body)(body, served, inside)


class _CurrentRequest:
    """The request is current only while the app's code runs: a server's thread goes on to other requests."""

    def __init__(self, served: ServedRequest) -> None:
        from meshtrace.probe.integrations.servers.served import serving

        self._served, self._serving = served, serving

    def __enter__(self) -> None:
        self._serving.set(self._served)
        self._served.join()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._serving.set(None)
        self._served.leave()
        if error is not None:
            self._served.finish(None if isinstance(error, StopIteration) else error)


class _Body:
    def __init__(self, body: Iterable[bytes], served: ServedRequest, inside: _CurrentRequest) -> None:
        self._body = body
        self._served = served
        self._inside = inside
        self._chunks: Iterator[bytes] | None = None

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        with self._inside:
            if self._chunks is None:
                self._chunks = iter(self._body)
            chunk = next(self._chunks)
        self._served.saw_body(chunk)
        return chunk

    def close(self) -> None:
        if not self._served.request.end_ns:
            self._served.request.outcome = "cancelled"
        try:
            with self._inside:
                if close := getattr(self._body, "close", None):
                    close()
        finally:
            self._served.finish()

    def __del__(self) -> None:
        self._served.finish(GeneratorExit())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `hasattr` would promise a special method, which only a class can give.
            raise AttributeError(name)
        return getattr(self._body, name)


class _SizedBody(_Body):
    def __len__(self) -> int:
        return len(self._body)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[bytes]:
        self._chunks = None  # A server may go through one that has a length twice, first to count its bytes.
        return self


def _headers(environ: Any) -> dict[str, str]:
    return {
        key[5:].lower().replace("_", "-"): value for key, value in environ.items() if key.startswith("HTTP_")
    }
