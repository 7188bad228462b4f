"""`egfuse cache`: shows or clears the disk cache."""

import argparse
from contextlib import suppress
from typing import Any

from egfuse.runtime import cache
from egfuse.support.errors import Error


def add_to(commands: Any) -> None:
    parser = commands.add_parser("cache", help="show or clear the disk cache")
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.set_defaults(do=_cache)


def _cache(given: argparse.Namespace) -> None:
    clearing, sizes = given.action == "clear", []
    try:
        for entry in cache.entries():
            with suppress(FileNotFoundError):  # another process may drop an entry at any time
                sizes.append(entry.stat().st_size)
                if clearing:
                    entry.unlink()
    except OSError as error:
        raise Error(f"cannot {given.action} the cache: {error}") from None
    entries = "entry" if len(sizes) == 1 else "entries"
    print(f"{cache.folder()}: {'removed ' if clearing else ''}{len(sizes):,} {entries}, {sum(sizes):,} bytes")
