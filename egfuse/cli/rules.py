"""`egfuse rules`: lists, shows and checks rules."""

import argparse
from collections.abc import Sequence
from typing import Any

from egfuse.cli.cases import rules_in
from egfuse.rules.catalog import all_rules
from egfuse.rules.check.checker import check_rule
from egfuse.rules.language.rule import Rule
from egfuse.support.errors import Error


def add_to(commands: Any) -> None:
    actions = commands.add_parser("rules", help="list, show or check rules").add_subparsers(required=True)
    listing = actions.add_parser("list", help="each rule's family, name and numerics")
    showing = actions.add_parser("show", help="a rule's equations, and the egglog that they become")
    checking = actions.add_parser("check", help="test rules on generated tensors, and try to prove them")
    showing.add_argument("name", metavar="NAME", help="a rule or a family")
    checking.add_argument("--only", dest="name", metavar="NAME", help="a rule or a family")
    for parser, action in ((listing, _list), (showing, _show), (checking, _check)):
        parser.add_argument("file", nargs="?", metavar="FILE", help="a Python file of rules (default: all installed)")
        parser.set_defaults(do=action, name=None)


def _chosen(given: argparse.Namespace) -> Sequence[Rule]:
    rules = all_rules() if given.file is None else rules_in(given.file)
    if chosen := [rule for rule in rules if given.name in (None, rule.name, rule.family)]:
        return chosen
    raise Error(f"there is no rule or family {given.name!r}: see egfuse rules list")


def _list(given: argparse.Namespace) -> None:
    rows = [(rule.family, rule.name, rule.numerics, rule.doc.partition("\n")[0]) for rule in _chosen(given)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _show(given: argparse.Namespace) -> None:
    for rule in _chosen(given):
        print(rule.show(), end="\n\n")


def _check(given: argparse.Namespace) -> None:
    rules, failed = _chosen(given), []
    for rule in rules:
        try:
            print(check_rule(rule), flush=True)
        except Error as error:
            print(error, flush=True)
            failed.append(rule.name)
    if failed:
        raise Error(f"{len(failed)} of {len(rules)} rules failed: {', '.join(failed)}")
