"""llama.cpp's server, from the xllamacpp wheel. It prints its URL, and ends when its stdin closes.

meshtrace knows an engine's process by its name and its flags, so this script has those of the real program.
"""

import argparse
import sys

if __name__ == "__main__":
    try:
        import xllamacpp
    except ImportError as error:
        sys.exit(f"{error}\nOn Linux it needs OpenMP's library: install the package libgomp1, or libgomp.")

    parser = argparse.ArgumentParser()
    for flag in ("--model", "--alias", "--threads", "--ctx-size", "--parallel"):
        parser.add_argument(flag)
    given, params = parser.parse_args(), xllamacpp.CommonParams()
    params.model.path, params.model_alias = given.model, {given.alias}
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = int(given.threads)
    params.n_ctx, params.n_parallel = int(given.ctx_size), int(given.parallel)
    params.hostnames, params.port, params.verbosity = ["127.0.0.1"], 0, 1  # A free port, and only errors.
    server = xllamacpp.Server(params)
    print(server.listening_address, flush=True)
    sys.stdin.read()
