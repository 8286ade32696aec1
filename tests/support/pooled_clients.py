"""Each HTTP library behind one blocking `post`, with a pool of a chosen size, and with retries."""

import asyncio
import contextlib
import threading
import time

import aiohttp
import httpx
import requests
import urllib3

_ATTEMPTS = 3
_BACK_OFF_S = 1


@contextlib.contextmanager
def with_httpx(connections=10):
    limits = httpx.Limits(max_connections=connections, max_keepalive_connections=0)
    with httpx.Client(limits=limits, timeout=60, trust_env=False, verify=False) as client:
        yield _retrying(
            lambda url, body: client.post(url, json=body).raise_for_status().json(), httpx.HTTPError
        )


@contextlib.contextmanager
def with_requests(connections=10):
    retry = urllib3.Retry(_ATTEMPTS - 1, allowed_methods=None, backoff_factor=_BACK_OFF_S)
    adapter = requests.adapters.HTTPAdapter(pool_maxsize=connections, pool_block=True, max_retries=retry)
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", adapter)
        session.mount("https://", adapter)
        yield lambda url, body: session.post(
            url, json=body, headers={"Connection": "close"}, verify=False
        ).json()


@contextlib.contextmanager
def with_aiohttp(connections=10):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    async def start():
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=connections, force_close=True, ssl=False)
        )

    async def post(url, body):
        async with session.post(url, json=body, raise_for_status=True) as response:
            return await response.json()

    session = run(start())
    try:
        yield _retrying(lambda url, body: run(post(url, body)), aiohttp.ClientError)
    finally:
        run(session.close())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _retrying(post, errors):
    def retried(url, body):
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(errors):
                return post(url, body)
            time.sleep(_BACK_OFF_S)
        return post(url, body)

    return retried


LIBRARIES = {"httpx": with_httpx, "aiohttp": with_aiohttp, "requests": with_requests}
FAILURES = (httpx.HTTPError, aiohttp.ClientError, requests.RequestException)
