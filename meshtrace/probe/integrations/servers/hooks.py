"""Puts the middleware into the common servers and web frameworks, and reads the route's template."""

from __future__ import annotations

from typing import Any

from meshtrace import faults, probe
from meshtrace.probe.integrations.patches import Args, Kwargs, Patches
from meshtrace.probe.integrations.servers import served
from meshtrace.probe.integrations.servers.asgi import ASGIMiddleware
from meshtrace.probe.integrations.servers.wsgi import WSGIMiddleware

_WSGI_WORKERS = ("SyncWorker", "ThreadWorker", "GeventWorker", "GeventPyWSGIWorker", "EventletWorker")


def install_starlette(applications: Any, patches: Patches) -> None:
    patches.wrap(applications.Starlette, "__call__", _asgi)
    # Again inside all middleware, where another instrumentation may have replaced the context.
    patches.wrap(applications.Router, "__call__", _asgi)


def install_uvicorn(config: Any, patches: Patches) -> None:
    patches.wrap(config.Config, "load", _load_asgi)


def install_uvicorn_exit(server: Any, patches: Patches) -> None:
    async def shutdown(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
        result = await wrapped(*args, **kwargs)
        if probe.running:  # uvicorn then ends the process by the signal that it got, with no exit handlers.
            probe.running.flush_before_death()
        return result

    patches.wrap(server.Server, "shutdown", shutdown)


def install_gunicorn(workers: Any, patches: Patches) -> None:
    patches.wrap(workers.Worker, "load_wsgi", _load_wsgi)


def install_flask(flask: Any, patches: Patches) -> None:
    def dispatch(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
        _routed(lambda: flask.request.url_rule and flask.request.url_rule.rule)
        return wrapped(*args, **kwargs)

    patches.wrap(flask.Flask, "__call__", _wsgi)
    patches.wrap(flask.Flask, "dispatch_request", dispatch)


def install_django(handlers: Any, patches: Patches) -> None:
    def resolve(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
        match = wrapped(*args, **kwargs)
        _routed(lambda: f"/{match.route}")
        return match

    patches.wrap(handlers.BaseHandler, "resolve_request", resolve)


def install_django_wsgi(handlers: Any, patches: Patches) -> None:
    patches.wrap(handlers.WSGIHandler, "__call__", _wsgi)


def install_django_asgi(handlers: Any, patches: Patches) -> None:
    patches.wrap(handlers.ASGIHandler, "handle", _asgi)


@faults.guarded
def _routed(template: Any) -> None:
    if current := served.current():
        current.join()
        current.route(template())


async def _asgi(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    return await (ASGIMiddleware(wrapped) if len(args) == 3 and not kwargs else wrapped)(*args, **kwargs)


def _wsgi(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    return (WSGIMiddleware(wrapped) if len(args) == 2 and not kwargs else wrapped)(*args, **kwargs)


def _load_asgi(wrapped: Any, config: Any, args: Args, kwargs: Kwargs) -> Any:
    result = wrapped(*args, **kwargs)
    if hasattr(config, "loaded_app"):
        config.loaded_app = ASGIMiddleware(config.loaded_app)
    _serving()
    return result


def _load_wsgi(wrapped: Any, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    result = wrapped(*args, **kwargs)
    # Other workers keep an ASGI or an aiohttp app under the same name.
    if type(worker).__name__ in _WSGI_WORKERS and hasattr(worker, "wsgi"):
        worker.wsgi = WSGIMiddleware(worker.wsgi)
    _serving()
    return result


def _serving() -> None:
    """So that the first request does not wait for the analyser's start. Any patching by gevent is over."""
    if probe.running:
        probe.running.connect()
