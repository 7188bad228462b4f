"""The command line. Each command is a module with `add_to`, which declares it and names the function that does it."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from egfuse.cli import cache, explain, export, rules, run, tune
from egfuse.support.errors import Error

__all__ = ["main"]

_COMMANDS = (run, explain, tune, export, rules, cache)


class _Parser(argparse.ArgumentParser):
    """It takes no abbreviation of a flag, since a script that used one could break when another flag is added."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="egfuse", description="A tensor fusion compiler built on an e-graph.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_to(commands)
    return parser


def main(arguments: Sequence[str] | None = None, /) -> int:
    """Runs a command, and gives its exit status. Bad usage raises `SystemExit`."""
    given = _parser().parse_args(arguments)
    try:
        given.do(given)
        sys.stdout.flush()
    except Error as error:
        print(f"egfuse: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except MemoryError as error:
        print(f"egfuse: out of memory: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as from `| head`; Python would raise it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0
