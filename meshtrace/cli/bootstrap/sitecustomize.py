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


def _start() -> None:
    # The program itself keeps the command's process id. Its children may be any other Python.
    is_the_program = os.environ.get("MESHTRACE_RUN_PID") == str(os.getpid())
    try:
        with _StandardLibrary():
            from meshtrace.runtime.lifecycle import start_unasked

            start_unasked(at_once=False, serves=is_the_program, importing=_StandardLibrary)
    except Exception as error:
        if is_the_program:
            print(f"meshtrace run: {sys.executable} goes on untraced: {error}", file=sys.stderr)


class _StandardLibrary:
    """While it is open, an import finds Python's module and not the app's of the same name."""

    def __enter__(self) -> None:
        self._folder = folder = sys.path[0] if sys.path else None
        listed = os.listdir(folder or ".") if folder is not None and os.path.isdir(folder or ".") else []
        names = {name.removesuffix(".py") for name in listed if _is_module(folder or ".", name)}
        is_pythons = folder == os.path.dirname(os.__file__)
        self._names = set() if is_pythons else names & sys.stdlib_module_names
        self._apps = self._take(lambda module: _lies_in(module, folder or "."))
        self._pythons_before = {name for name in sys.modules if name.partition(".")[0] in self._names}
        if self._names:
            del sys.path[0]

    def __exit__(self, *_: object) -> None:
        if self._names:
            self._take(lambda module: module.__name__ not in self._pythons_before)
            sys.modules.update(self._apps)
            sys.path.insert(0, self._folder or "")

    def _take(self, wanted: "Any") -> "dict[str, Any]":
        found = (name for name in tuple(sys.modules) if name.partition(".")[0] in self._names)
        return {name: sys.modules.pop(name) for name in found if wanted(sys.modules[name])}


def _is_module(folder: str, name: str) -> bool:
    return name.endswith(".py") or (
        name in sys.stdlib_module_names and os.path.exists(os.path.join(folder, name, "__init__.py"))
    )


def _lies_in(module: "Any", folder: str) -> bool:
    top = sys.modules.get(module.__name__.partition(".")[0], module)
    place = os.path.abspath(getattr(top, "__file__", None) or os.sep).removesuffix(f"{os.sep}__init__.py")
    return os.path.dirname(place) == os.path.abspath(folder)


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
    else:
        sys.meta_path.insert(0, _Trigger(modules))


_wait_for_the_app()
_run_the_one_we_hide()
