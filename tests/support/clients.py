"""Each client library, asking one question. Each gives what the app would get."""

import asyncio
import http.client
import inspect
import json
import urllib.request
from urllib.parse import urlsplit

import aiohttp
import anthropic
import httpx
import httpx2
import ollama
import openai
import requests
import urllib3

MESSAGES = [{"role": "user", "content": "Write a long guide to saving, in ten steps."}]
NATIVE, COMPATIBLE = "/api/chat", "/v1/chat/completions"
ANTHROPIC = "/v1/messages"
_JSON = {"Content-Type": "application/json"}
CLIENTS = {}


def client(*paths):
    def register(function):
        ask = function
        if inspect.iscoroutinefunction(function):
            ask = lambda *arguments: asyncio.run(function(*arguments))  # noqa: E731
        CLIENTS[function.__name__.removeprefix("with_")] = ask, paths or (NATIVE, COMPATIBLE)

    return register


def ask(name, url, path, stream, tokens=8):
    body = {"model": "smol", "messages": MESSAGES, "stream": stream}
    limits = {"options": {"num_predict": tokens, "temperature": 0}}
    return CLIENTS[name][0](
        url + path, body | (limits if path == NATIVE else {"max_tokens": tokens, "temperature": 0})
    )


def table(path):
    return [
        (name, stream) for name, (_, paths) in CLIENTS.items() if path in paths for stream in (False, True)
    ]


@client(NATIVE)
def with_ollama(url, body):
    reply = ollama.Client(url.removesuffix(NATIVE)).chat(**body)
    return list(reply) if body["stream"] else reply


@client(NATIVE)
async def with_ollama_async(url, body):
    reply = await ollama.AsyncClient(url.removesuffix(NATIVE)).chat(**body)
    return [part async for part in reply] if body["stream"] else reply


@client(COMPATIBLE)
def with_openai(url, body):
    with openai.OpenAI(base_url=url.removesuffix("/chat/completions"), api_key="none") as api:
        reply = api.chat.completions.create(**body)
        return (type(reply), list(reply)) if body["stream"] else reply


@client(COMPATIBLE)
async def with_openai_async(url, body):
    async with openai.AsyncOpenAI(base_url=url.removesuffix("/chat/completions"), api_key="none") as api:
        reply = await api.chat.completions.create(**body)
        return (type(reply), [part async for part in reply]) if body["stream"] else reply


@client(ANTHROPIC)
def with_anthropic(url, body):
    body = {key: value for key, value in body.items() if key != "temperature"}
    with anthropic.Anthropic(base_url=url.removesuffix(ANTHROPIC), api_key="none") as api:
        reply = api.messages.create(**body)
        return (type(reply), list(reply)) if body["stream"] else reply


@client(ANTHROPIC)
async def with_anthropic_async(url, body):
    asked = {key: body[key] for key in ("model", "messages", "max_tokens")}
    async with anthropic.AsyncAnthropic(base_url=url.removesuffix(ANTHROPIC), api_key="none") as api:
        if not body["stream"]:
            return await api.messages.create(**asked)
        async with api.messages.stream(**asked) as reply:
            return [text async for text in reply.text_stream]


def _httpx(library, url, body):
    with library.Client(verify=False, timeout=60) as api, api.stream("POST", url, json=body) as response:
        return type(response), list(response.iter_lines()) if body["stream"] else response.read()


async def _httpx_async(library, url, body):
    async with (
        library.AsyncClient(verify=False, timeout=60) as api,
        api.stream("POST", url, json=body) as response,
    ):
        return type(response), [line async for line in response.aiter_lines()] if body[
            "stream"
        ] else await response.aread()


@client()
def with_httpx(url, body):
    return _httpx(httpx, url, body)


@client()
async def with_httpx_async(url, body):
    return await _httpx_async(httpx, url, body)


@client()
def with_httpx2(url, body):
    return _httpx(httpx2, url, body)


@client()
async def with_httpx2_async(url, body):
    return await _httpx_async(httpx2, url, body)


@client()
def with_requests(url, body):
    with requests.post(url, json=body, stream=body["stream"]) as response:
        return (
            type(response),
            type(response.raw),
            list(response.iter_lines()) if body["stream"] else response.json(),
        )


@client()
def with_urllib3(url, body):
    with urllib3.PoolManager() as pool:
        response = pool.request("POST", url, json=body, preload_content=not body["stream"])
        return type(response), b"".join(response.stream()) if body["stream"] else response.data


@client()
def with_urllib(url, body):
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), _JSON)) as response:
        return type(response), list(response) if body["stream"] else response.read()


@client()
def with_http_client(url, body):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    try:
        connection.request("POST", urlsplit(url).path, json.dumps(body), _JSON)
        response = connection.getresponse()
        return type(response), list(response) if body["stream"] else response.read()
    finally:
        connection.close()


@client()
async def with_aiohttp(url, body):
    async with aiohttp.ClientSession() as session, session.post(url, json=body) as response:
        content = [line async for line in response.content] if body["stream"] else await response.json()
        return type(response), type(response.content), content
