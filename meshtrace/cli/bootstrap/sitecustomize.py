"""Python imports this at start-up, because `meshtrace run` put its folder first on PYTHONPATH.

It imports nothing: gevent must patch `ssl` before others use it, and the app may have its own `email.py`.
meshtrace starts only once the app has imported something through which a request can begin.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Trigger:
    """An import hook that finds nothing itself, and leaves each module its own loader."""

    def __init__(self, modules: "list[str]") -> None:
        self._modules = set(modules)
        self._finding: set[str] = set()
        self._depth = 0

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in self._modules or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
            spec = next((found for one in finders if (found := one.find_spec(name, path, target))), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def load(self, loader: "Any", module: "Any") -> None:
        self._depth += 1
        try:
            loader.exec_module(module)
        finally:
            self._depth -= 1
        if self._modules and not self._depth:  # One may import another, and is not whole until it returns.
            self._modules = set()
            _start()


class _Loader:
    def __init__(self, loader: "Any", trigger: _Trigger) -> None:
        self._loader, self._trigger = loader, trigger

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._trigger.load(self._loader, module)


def _start(*, connects: bool = True) -> None:
    # The program itself keeps the command's process id. Its children may be any other Python.
    is_the_program = os.environ.get("MESHTRACE_RUN_PID") == str(os.getpid())
    try:
        from meshtrace.probe.lifecycle import start_unasked

        start_unasked(connects=connects and is_the_program)
    except Exception as error:
        if is_the_program:
            print(f"meshtrace run: {sys.executable} goes on untraced: {error}", file=sys.stderr)


def _hidden_by_the_app() -> "set[str]":
    """Python's modules for which the app's folder has one of the same name, such as its own queue.py."""
    script, found = os.path.realpath("".join(sys.argv[:1])), set()
    for folder in (
        os.path.dirname(script) if os.path.isfile(script) else ".",
        ".",
    ):  # Servers add the second.
        for name in os.listdir(folder) if os.access(folder, os.R_OK) else ():
            stem = name.removesuffix(".py")
            if stem in sys.stdlib_module_names and (
                stem != name or os.path.exists(f"{folder}/{name}/__init__.py")
            ):
                found.add(stem)
    return found


def _start_before_the_app(hidden: "set[str]") -> None:
    """Its folder is not on the path yet, so we get Python's modules. The app then imports its own."""
    before = set(sys.modules)
    _start(connects=False)
    if installer := sys.modules.get("meshtrace.probe.integrations.installer"):
        installer.import_all()
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in hidden:
            del sys.modules[name]


def _run_the_one_we_hide() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _wait_for_the_app() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    modules = os.environ.get("MESHTRACE_RUN_AFTER", "").split()
    if any(name in sys.modules for name in modules):
        _start()
    elif hidden := _hidden_by_the_app():
        _start_before_the_app(hidden)
    else:
        sys.meta_path.insert(0, _Trigger(modules))


_wait_for_the_app()
_run_the_one_we_hide()
