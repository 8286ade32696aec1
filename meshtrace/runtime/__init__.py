"""meshtrace's life in a process: start, fork and exit; the worker, and the outputs that subscribe to it."""
