"""What is load-tested: Ollama, an OpenAI-compatible server, or the user's own agent."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import hashlib
import inspect
import ipaddress
import json
import os
import pkgutil
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from meshtrace.bench import streams
from meshtrace.discovery import ports
from meshtrace.engines.metadata import fetch
from meshtrace.errors import InputError
from meshtrace.json_fields import Json, child, children, count, name, parse
from meshtrace.protocols.ollama import LOAD_OPTIONS


@dataclass(frozen=True)
class Completion:
    text: str
    input_tokens: int | None = None
    received_ns: int = 0  # When its last byte came, if that was before it had been parsed.


class EngineError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Target:
    takes_max_tokens = True
    counts_tokens = True
    is_local = True
    description: dict[str, Any]

    async def ask(self, prompt: str, max_tokens: int | None) -> Completion:
        raise NotImplementedError

    def unload(self) -> bool:
        """Whether the next request will be a cold one."""
        return False

    def is_up(self) -> bool:
        return True


class Server(Target):
    def __init__(self, url: str, *, allow_remote: bool) -> None:
        self._url = url.removesuffix("/v1")
        self._parts = urlsplit(self._url)
        self._headers = {"Content-Type": "application/json"}
        if key := os.environ.get("MESHTRACE_BENCH_API_KEY"):
            self._headers["Authorization"] = f"Bearer {key.strip()}"
        self._shown = shown = self._parts.netloc.rpartition("@")[2]
        self._addresses = addresses = ports.addresses_of(self._parts.hostname or "")
        parsed = [ipaddress.ip_address(address) for address in addresses]
        self.is_local = bool(parsed) and all(one.is_loopback or one.is_unspecified for one in parsed)
        if not self.is_local and not allow_remote:
            raise InputError(
                f"{shown} is not a loopback address. If you are allowed to load-test it, pass --allow-remote"
            )

        try:
            self.models = self._models()
        except OSError as error:
            raise InputError(
                f"no engine answers at {shown} ({error}). Start it, or name it with --url"
            ) from error
        self._native = not url.endswith("/v1") and "version" in self._get("/api/version")

    def use(self, model: str | None, context_tokens: int) -> Server:
        """For `ask`. One context size serves the whole matrix, or each change would load the model again."""
        self._model, self._context_tokens = self.choose(model), context_tokens
        self.description = {
            "target": "ollama" if self._native else "openai-compatible",
            "server": self._shown,
            "model": self._model,
            "digest": self._digest(self._addresses),
            "tools": "fixtures",
        }
        return self

    async def ask(self, prompt: str, max_tokens: int | None) -> Completion:
        options = {"num_ctx": self._context_tokens} if self._native else {}
        return await self._send(self._model, [{"role": "user", "content": prompt}], max_tokens, options)

    async def chat(
        self, model: str, messages: list[Json], tokens: int, options: Mapping[str, str]
    ) -> Completion:
        """An answer of just so many tokens, where the engine can be told to ignore its end."""
        typed = {key: _typed(text) for key, text in options.items()}
        exact = {} if self._native else {"ignore_eos": True, "min_tokens": tokens}
        return await self._send(model, messages, tokens, typed | exact)

    async def _send(
        self, model: str, messages: list[Json], max_tokens: int | None, options: Json
    ) -> Completion:
        body = {key: value for key, value in options.items() if key not in LOAD_OPTIONS}
        body |= {"model": model, "messages": messages, "stream": True}
        if self._native:
            body["options"] = {key: value for key, value in options.items() if key in LOAD_OPTIONS}
            body["options"] |= {"num_predict": max_tokens, "temperature": 0}
        else:
            body |= {"max_tokens": max_tokens, "temperature": 0, "stream_options": {"include_usage": True}}
        path = "/api/chat" if self._native else "/v1/chat/completions"
        response = await streams.post(self._url + path, self._headers, json.dumps(body).encode())
        if response.status != 200:
            raise EngineError(
                f"status {response.status}: {response.body[:300].decode(errors='replace')}", response.status
            )
        return _completion(response.body, response.received_ns)

    def unload(self) -> bool:
        if not self._native:
            return False
        with contextlib.suppress(OSError):
            body = json.dumps({"model": self._model, "messages": [], "keep_alive": 0}).encode()
            fetch(f"{self._url}/api/chat", body, self._headers, timeout_s=60)
        for _ in range(100):
            if all(name(entry, "name") != self._model for entry in children(self._get("/api/ps"), "models")):
                return True
            time.sleep(0.1)
        return False

    def is_up(self) -> bool:
        return bool(self._get("/v1/models"))

    def _models(self) -> list[str]:
        """Raises OSError."""
        status, data = fetch(f"{self._url}/v1/models", headers=self._headers, timeout_s=10)
        if status in (301, 302, 307, 308):
            raise OSError(f"status {status}, a redirect, which is not followed")
        if status in (401, 403):
            raise OSError(f"status {status}, refused; a key goes in MESHTRACE_BENCH_API_KEY")
        if status != 200:
            raise OSError(f"status {status}")
        return [name(entry, "id") or "" for entry in children(parse(data) or {}, "data")]

    def _get(self, path: str) -> Json:
        try:
            status, data = fetch(self._url + path, headers=self._headers, timeout_s=10)
        except OSError:
            return {}
        return (status == 200 and parse(data)) or {}

    def matching(self, model: str | None) -> list[str]:
        return [one for one in self.models if model is None or one in (model, f"{model}:latest")]

    def choose(self, model: str | None) -> str:
        if len(candidates := self.matching(model)) == 1:
            return candidates[0]
        has = f"It has: {', '.join(self.models[:20]) or 'none'}"
        if model is None:
            raise InputError(f"name a model with --model. {has}")
        remedy = f"Run `ollama pull {model}`. " if self._native else ""
        raise InputError(f"the engine has no model {model!r}. {remedy}{has}")

    def _digest(self, addresses: set[str]) -> str | None:
        for entry in children(self._get("/api/tags"), "models") if self._native else ():
            if name(entry, "name") == self._model and (digest := name(entry, "digest")):
                return f"sha256:{digest}"
        path = self._get("/props").get("model_path")
        port = (
            ports.find(addresses, self._parts.port or (443 if self._parts.scheme == "https" else 80))
            if self.is_local and path
            else None
        )
        with contextlib.suppress(OSError):
            if port and isinstance(path, str):
                with port.resolve(path).open("rb") as file:
                    hashed = hashlib.sha256()
                    while block := file.read(2**22):
                        hashed.update(block)
                return f"sha256:{hashed.hexdigest()}"
        return None


def _typed(text: str) -> object:
    """A number or a truth value is not sent as a string."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _completion(data: bytes, received_ns: int) -> Completion:
    """Parsed only when the stream has ended, so that the driver keeps up with many of them."""
    pieces, input_tokens, complete = [], None, False
    for line in data.splitlines():
        frame = parse(line.removeprefix(b"data:")) if b"{" in line else None
        if frame is None:
            continue
        if frame.get("error"):
            raise EngineError(str(frame["error"])[:300])
        choice = next(iter(children(frame, "choices")), {})
        said = (child(choice, "delta") or child(choice, "message") or child(frame, "message")).get("content")
        pieces.append(said if isinstance(said, str) else "")
        complete = complete or frame.get("done") is True or bool(choice.get("finish_reason"))
        input_tokens = (
            count(frame, "prompt_eval_count") or count(child(frame, "usage"), "prompt_tokens") or input_tokens
        )
    if not complete:
        raise EngineError("the reply was cut off")
    return Completion("".join(pieces), input_tokens, received_ns)


class Agent(Target):
    """A function from a prompt to an answer: plain, async, or a generator of text."""

    counts_tokens = False

    def __init__(self, reference: str, tools: str) -> None:
        sys.path.insert(0, os.getcwd())
        try:
            self._function = pkgutil.resolve_name(reference)
            parameters = inspect.signature(self._function).parameters
        except Exception as error:  # Whatever the user's module raises as it is imported.
            raise InputError(f"cannot load the agent {reference!r} as module:function: {error!r}") from error
        self.takes_max_tokens = "max_tokens" in parameters
        self.description = {
            "target": "agent",
            "server": None,
            "model": reference,
            "digest": None,
            "tools": tools,
        }

    async def ask(self, prompt: str, max_tokens: int | None) -> Completion:
        call = functools.partial(
            self._function, prompt, **({"max_tokens": max_tokens} if self.takes_max_tokens else {})
        )
        is_async = inspect.iscoroutinefunction(self._function) or inspect.isasyncgenfunction(self._function)
        result = call() if is_async else await _in_a_thread(call)
        if inspect.isasyncgen(result):
            result = "".join([str(piece) async for piece in result])
        elif inspect.isawaitable(result):
            result = await result
        return Completion(result if isinstance(result, str) else json.dumps(result, default=str))


def _in_a_thread(call: Callable[[], Any]) -> Awaitable[Any]:
    """Not a pool's thread, which a timeout or Ctrl-C would have to wait for."""
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result = call()
            outcome.set_result("".join(map(str, result)) if inspect.isgenerator(result) else result)
        except BaseException as error:
            outcome.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return asyncio.wrap_future(outcome)
