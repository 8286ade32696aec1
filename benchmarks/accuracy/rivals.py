"""Makes the plants' other callers' calls from another process, which is traced or not."""

import contextlib
import contextvars
import itertools
import json
import subprocess
import sys
import threading

import httpx

import meshtrace

AGENT = "other"
is_a_rival = contextvars.ContextVar("is_a_rival", default=False)


class RivalProcess:
    """It is started beforehand, so that its imports take no CPU from a plant."""

    current = None

    def __init__(self, init_arguments):
        """With None it is not traced. With this process's own arguments, it shares the analyser."""
        self.is_traced = init_arguments is not None
        command = [sys.executable, "-m", __name__, json.dumps(init_arguments)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._process.stdout.readline()
        self._numbers, self._ended, self._lock = itertools.count(), {}, threading.Lock()
        threading.Thread(target=self._note_ends, daemon=True).start()

    def post(self, url, body):
        with self._lock:
            number = next(self._numbers)
            ended = self._ended[number] = threading.Event()
            print(json.dumps([number, url, body]), file=self._process.stdin, flush=True)
        if not ended.wait(600):
            raise TimeoutError("the rival's process did not answer")

    def close(self):
        self._process.stdin.close()
        self._process.wait()

    def _note_ends(self):
        with self._process.stdout as lines:
            for line in lines:
                self._ended.pop(int(line)).set()


def serve(init_arguments):
    if init_arguments is not None:
        meshtrace.init(**init_arguments)
    client = httpx.Client(timeout=600, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))

    def post(number, url, body):
        try:
            with contextlib.nullcontext() if init_arguments is None else meshtrace.request(AGENT):
                client.post(url, json=body).raise_for_status()
        finally:
            sys.stdout.write(f"{number}\n")
            sys.stdout.flush()

    print("ready", flush=True)
    for line in sys.stdin:
        threading.Thread(target=post, args=json.loads(line)).start()


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
