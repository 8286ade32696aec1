"""Prints every command's arguments, one a line. It asks the parser, since --help omits a deprecated flag."""

import argparse
import contextlib
import runpy
import sys
from unittest import mock

NUMBERS = {None: "one value", 0: "no value", "?": "one value or none", "+": "several values"}


def parser_for(*arguments):
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    sys.argv = ["meshtrace", *arguments]
    with stop as parse, contextlib.suppress(SystemExit):
        runpy.run_module("meshtrace", run_name="__main__")
    return parse.call_args.args[0]


def commands(parser):
    return next(action.choices for action in parser._actions if action.nargs == argparse.PARSER)


def arguments_of(command, parser):
    flags = sorted(one.option_strings[0] for one in parser._actions if one.required and one.option_strings)
    yield f"{command} requires the flags ({', '.join(flags)})"
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        for name in action.option_strings or [f"argument {positional.index(action) + 1}"]:
            yield f"{command} {name} takes {NUMBERS.get(action.nargs, 'the rest')}"
            yield from (f"{command} {name} {choice}" for choice in action.choices or ())
            if isinstance(action, argparse._AppendAction):
                yield f"{command} {name} may be repeated"
            if action.default and action.default != argparse.SUPPRESS:
                yield f"{command} {name} defaults to {action.default}"


top = parser_for("--help")
print(*arguments_of("meshtrace", top), sep="\n")
for command in commands(top):
    print(*arguments_of(command, commands(parser_for(command))[command]), sep="\n")
