"""`egfuse explain`: what was decided for a fusion, and why."""

import argparse
from typing import Any

from egfuse.cli import cases


def add_to(commands: Any) -> None:
    parser = commands.add_parser("explain", help="show a fusion's kernels, and why they were chosen")
    cases.add_arguments(parser)
    parser.add_argument("--source", action="store_true", help="print each kernel's source")
    parser.add_argument("--html", metavar="FILE", help="write a page, in place of the text")
    parser.set_defaults(do=_explain)


def _explain(given: argparse.Namespace) -> None:
    if given.html is not None:
        cases.program_of(cases.case_of(given)).explain().save(given.html)
        print(f"wrote {given.html}")
        return
    found = cases.cases_of(given)
    for case in found:
        text = cases.program_of(case).explain().text(source=given.source)
        print(f"{case.name}\n{text}" if len(found) > 1 else text)
