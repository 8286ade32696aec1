"""How an engine is started and called, and what a change of a setting makes of that."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import PurePath

from meshtrace import engines
from meshtrace.engines.engine import Engine
from meshtrace.records.model import SettingChange

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_FLAG = re.compile(r"--?[A-Za-z]")  # "-1" is a value.
# These run a command as another user or in another place, or give it an environment of its own.
_DETACHING = frozenset(
    (
        "sudo",
        "su",
        "doas",
        "runuser",
        "ssh",
        "docker",
        "podman",
        "nerdctl",
        "kubectl",
        "systemd-run",
        "srun",
        "env",
    )
)


@dataclass(frozen=True)
class Launch:
    command: tuple[str, ...]
    variables: Mapping[str, str | None] = field(default_factory=dict)  # None unsets an inherited one.
    request_options: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_words(cls, words: Sequence[str]) -> Launch:
        """As a shell takes them: variables may come first, with or without `env`."""
        words = words[1:] if words[:1] == ["env"] else words
        unset: dict[str, str | None] = {}
        while words[:1] == ["-u"] and words[1:]:
            unset[words[1]], words = None, words[2:]
        assignments = list(takewhile(_ASSIGNMENT.match, words))
        variables = {name: value for name, _, value in (word.partition("=") for word in assignments)}
        return cls(tuple(words[len(assignments) :]), unset | variables)

    def __str__(self) -> str:
        unset = [f"-u {name}" for name, value in self.variables.items() if value is None]
        given = [
            f"{name}={shlex.quote(value)}" for name, value in self.variables.items() if value is not None
        ]
        return " ".join([*["env"] * bool(unset), *unset, *given, shlex.join(self.command)])

    @property
    def engine(self) -> Engine:
        return engines.of_command(self.command[self._launcher_words :]) or engines.UNKNOWN

    @property
    def detached_by(self) -> str | None:
        """A launcher behind which the engine would not get our variables, or could not be stopped."""
        words = self.command[: self._launcher_words]
        if words and words[0].startswith("-"):  # An option of the `env` that came first.
            return f"env {words[0]}"
        return next((name for word in words if (name := PurePath(word).name) in _DETACHING), None)

    @property
    def _launcher_words(self) -> int:
        """Before the engine's own, as in "taskset -c 0-3 llama-server"."""
        return next((at for at in range(len(self.command)) if engines.of_command(self.command[at:])), 0)

    def changed(self, change: SettingChange) -> Launch:
        launch = self.with_setting(change.name, change.proposed)
        for name, value in _settings_in(change.also.split()):
            launch = launch.with_setting(name, value)
        return launch

    def with_setting(self, name: str, value: str | None) -> Launch:
        """None removes it."""
        if name.startswith("-"):
            added = () if value is None else (name, value) if value else (name,)
            return replace(self, command=(*self._without(name), *added))
        if name.isupper():
            return replace(self, variables={**self.variables, name: value})
        others = {key: text for key, text in self.request_options.items() if key != name}
        return replace(self, request_options=others if value is None else others | {name: value})

    def _without(self, flag: str) -> Iterator[str]:
        option = next((one for one in self.engine.options.values() if flag in one.names), None)
        aliases = option.names if option else [flag]
        value_follows = False
        yield from self.command[: self._launcher_words]
        for word in self.command[self._launcher_words :]:
            typed, joined, _ = word.partition("=")
            is_value, value_follows = value_follows and not _FLAG.match(word), False
            if word.startswith("-") and (typed := typed.replace("_", "-")) in aliases:
                # A flag that turns a thing off by its presence takes no value.
                value_follows = not (joined or (option and option.is_off({typed: ""})))
            elif not is_value:
                yield word


def _settings_in(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if _ASSIGNMENT.match(word):
            name, _, value = word.partition("=")
            yield name, value
        elif _FLAG.match(word):
            yield word, "" if _FLAG.match(following) or _ASSIGNMENT.match(following) else following
