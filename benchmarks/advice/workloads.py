"""What the app does. Each generator prepares, and then yields the work of one request after another."""

import itertools
import random
import threading
import time

import meshtrace

AGENT = "assistant"
_ESSAY = "Write a long guide to saving for retirement, in ten detailed numbered steps."
_random = random.Random(1)


def _said(text, role="user"):
    return {"role": role, "content": text}


def _statement(lines):
    """New text, of about 17 tokens a line."""
    return "".join(
        f"Paid {_random.randrange(99_999)} for item {_random.randrange(999)}.\n" for _ in range(lines)
    )


def answer(client, tokens=24):
    while True:
        yield lambda: client.chat([_said(_ESSAY)], tokens)


def few_words(client):
    return answer(client, 6)


def occasional(client):
    for work in answer(client, 6):
        time.sleep(2.2)
        yield work


def document(client):
    while True:
        yield lambda: client.chat([_said(f"{_statement(10)}Sum these up.")], 6)


def chats(client, count=3, earlier_turns=5):
    """Conversations that take turns. Each turn adds a little to a long history."""

    def turn(history):
        # From 32 new tokens on, a BLAS build of llama.cpp converts all its weights, which would hide a hit.
        history.append(_said("And then?"))
        history.append(_said(client.chat(history, 6), "assistant"))

    histories = [[] for _ in range(count)]
    for history in histories:
        for _ in range(earlier_turns):
            history += [_said(_statement(2)), _said("I have noted these payments.", "assistant")]
        with meshtrace.request(AGENT):
            turn(history)
    for history in itertools.cycle(histories):
        yield lambda history=history: turn(history)


def chat(client):
    return chats(client, 1, 9)


def question_during_an_essay(client):
    def essay(begun):
        with meshtrace.request(AGENT):
            client.chat([_said(_ESSAY)], 80, begun.set)

    while True:
        begun = threading.Event()
        other = threading.Thread(target=essay, args=(begun,))
        other.start()
        begun.wait(60)
        try:
            yield lambda: client.chat([_said("What is a bond?")], 8)
        finally:
            other.join()


def retrieval(client):
    def work():
        client.embed(_ESSAY)
        client.chat([_said(_ESSAY)], 6)

    with meshtrace.request(AGENT):
        work()
    while True:
        yield work
