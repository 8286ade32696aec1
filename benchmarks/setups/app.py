"""The app under test. It reads its calls from stdin, and knows nothing of the set-up but a URL."""

import json
import socket
import sys
import threading
import time
import urllib.request
from urllib.parse import urlsplit

import meshtrace


def messages(prompt):
    return [{"role": "user", "content": prompt}]


def through_openai(url, model, *, stream):
    import openai

    create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create

    def ask(prompt, tokens):
        reply = create(
            model=model, messages=messages(prompt), max_tokens=tokens, temperature=0, stream=stream
        )
        return list(reply) if stream else reply

    return ask


def through_anthropic(url, model):
    import anthropic

    create = anthropic.Anthropic(base_url=url, api_key="none").messages.create
    greedy = {"temperature": 0}
    return lambda prompt, tokens: create(
        model=model, messages=messages(prompt), max_tokens=tokens, extra_body=greedy
    )


def through_ollama(url, model):
    import ollama

    chat = ollama.Client(url).chat
    return lambda prompt, tokens: chat(
        model, messages(prompt), options={"num_predict": tokens, "temperature": 0}
    )


def through_httpx(url, model, path):
    """llama-server and vLLM have no client of their own, so this is the plain completion route of each."""
    import httpx

    client = httpx.Client(base_url=url, timeout=300)

    def ask(prompt, tokens):
        turn = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
        client.post(
            path, json={"model": model, "prompt": turn, "max_tokens": tokens, "temperature": 0}
        ).raise_for_status()

    return ask


CLIENTS = {
    "openai-streamed": lambda *where: through_openai(*where, stream=True),
    "openai-whole": lambda *where: through_openai(*where, stream=False),
    "anthropic": through_anthropic,
    "ollama": through_ollama,
    "/completion": lambda *where: through_httpx(*where, "/completion"),
    "/v1/completions": lambda *where: through_httpx(*where, "/v1/completions"),
}


def unload(engine_url, model):
    """As Ollama does after five idle minutes. A bare socket keeps it out of meshtrace's sight."""
    address, body = urlsplit(engine_url), json.dumps({"model": model, "keep_alive": 0})
    with socket.create_connection((address.hostname, address.port)) as connection:
        head = f"POST /api/generate HTTP/1.0\r\nHost: {address.netloc}\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        connection.makefile("rb").read()
    while json.load(urllib.request.urlopen(f"{engine_url}/api/ps"))["models"]:
        time.sleep(0.05)


def main():
    plan = json.load(sys.stdin)
    ask = CLIENTS[plan["client"]](plan["url"], plan["model"])

    def request(name, call):
        with meshtrace.request(name):
            ask(*call)

    for step in plan["steps"]:
        if step["unload"]:
            unload(plan["engine_url"], plan["model"])
        ahead = [threading.Thread(target=request, args=("ahead", call)) for call in step["ahead"]]
        for thread in ahead:
            thread.start()
        time.sleep(step["head_start_s"])
        request(step["name"], step["call"])
        for thread in ahead:
            thread.join()
    meshtrace.flush(30)


if __name__ == "__main__":
    main()
