"""Applies rules to a graph, round by round, until nothing new comes or a budget is spent.

egglog finds the matches. A right side may need index arithmetic, so it is worked out here, once for each different
tuple of heads and types, and its nodes go back to egglog to be merged.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from egfuse.graph.discontinuities import exact_quotients
from egfuse.graph.signature import Graph
from egfuse.graph.terms import Head, Input, Reduce, Term, walk
from egfuse.rules import pool
from egfuse.rules.conditions import Fact, MustBeExact, Within
from egfuse.rules.definition import Rule
from egfuse.rules.egraph import EGraph
from egfuse.rules.engine import Query
from egfuse.rules.equation import Equation
from egfuse.rules.ledger import Ledger

# Budgets count rows and rounds, never seconds, so that every machine gets the same e-graph.
ROUNDS = 24
ROWS_OF_A_RULE = 400  # and as many again as `ROWS_FOR_A_TERM` for each term of the graph
ROWS_FOR_A_TERM = 3
RULES_AT_FULL_BUDGET = 3
NODES_IN_A_CLASS = 12  # from one rule


class Match(NamedTuple):
    """What is at each slot of a left side, by the ledger's numbers. An open slot has no head."""

    heads: tuple[int | None, ...]
    types: tuple[int, ...]


@dataclass(frozen=True)
class Template:
    """A right side. A place is a slot of the left side, or else, counting on, one of `nodes`."""

    nodes: tuple[tuple[int, tuple[int, ...], int], ...]  # head, places of the operands, type
    result: int


class Saturation:
    def __init__(self, graph: Graph, rules: Sequence[Rule]) -> None:
        self.graph, self.ledger = graph, Ledger()
        self.equations: dict[Query, list[tuple[Rule, Equation]]] = {}
        for rule in rules:
            for equation in rule.equations:
                self.equations.setdefault(equation.query, []).append((rule, equation))
        self.class_of: dict[Term, int] = {}
        self.uses: Counter[int] = Counter()
        self.templates: dict[tuple[Equation, Match, tuple[bool, ...]], Template | None] = {}
        self.fired: Counter[str] = Counter()
        self.rows: Counter[Rule] = Counter()
        self.added_to: Counter[tuple[Rule, int]] = Counter()
        self.stopped: dict[Rule, None] = {}
        self._load()
        self.budget = ROWS_OF_A_RULE + ROWS_FOR_A_TERM * len(self.class_of)
        self.most_rows = len(self.class_of) + RULES_AT_FULL_BUDGET * self.budget

    def _load(self) -> None:
        """Adds the terms that the user wrote, and prefers those that hand schedules ask for."""
        ledger, graph, entries = self.ledger, self.graph, {}
        terms = walk([*graph.roots, *(term for pin in graph.pins for term in (pin.term, pin.scheduled))])
        exact = exact_quotients(terms, graph.roots)
        for term in terms:
            head = ledger.exact_head(term.head) if term in exact else ledger.heads(term.head)
            operands = tuple([self.class_of[operand] for operand in term.operands])
            entries[term] = ledger.add(head, operands, ledger.types(term.type), None)
            self.class_of[term] = entries[term].eclass
            self.uses.update(set(operands))
        self.uses.update(self.class_of[root] for root in graph.roots)
        for pin in graph.pins:
            ledger.merge(self.class_of[pin.term], self.class_of[pin.scheduled])
            under = set(walk([pin.term]))
            for term in walk([pin.scheduled], stop=under.__contains__):
                entries[term].preferred |= term not in under
        # A stage with bindings must be computed as it stands, and no rule may find its readers a way round it.
        reading = {term for pin in graph.pins if pin.bound for term in (pin.term, *dict(pin.bound))}
        for term in walk(graph.roots) if reading else ():
            if not reading.isdisjoint(term.operands) and not isinstance(term.head, Reduce):
                reading.add(term)
        replaced = {pin.term for pin in graph.pins if pin.scheduled is not pin.term}
        for term in reading - replaced:
            entries[term].preferred = True

    def run(self) -> None:
        ledger, egglog = self.ledger, pool.acquire()
        egglog.start(list(self.equations))
        by_position = list(self.equations.values())
        growing: Counter[Rule] = Counter()
        for round_number in range(ROUNDS + 1):
            rows, ledger.pending = ledger.pending, []
            is_last = round_number == ROUNDS or ledger.crowding.is_crowded
            step = egglog.step(rows, search=not is_last)
            ledger.learn(step.merged)
            if is_last:
                self.stopped.update(dict.fromkeys(growing))
                break
            before = self.rows.copy()
            for position, *columns in step.matches:
                for rule, equation in by_position[position]:
                    self._apply(rule, equation, columns[: len(equation.slots)], columns[len(equation.slots) :])
            growing = self.rows - before
            if not ledger.pending:
                break
        pool.release(egglog)

    def _apply(self, rule: Rule, equation: Equation, classes: list[int], heads: list[int]) -> None:
        ledger, root = self.ledger, classes[equation.roots[0]]
        if ledger.is_constant(root):  # nothing is cheaper, and a second value could only contradict the first
            return
        if len(ledger.entries) >= self.most_rows:
            self.stopped.update(dict.fromkeys(greediest for greediest, _ in self.rows.most_common(1)))
            return
        if self.rows[rule] >= self.budget or self.added_to[rule, root] >= NODES_IN_A_CLASS:
            self.stopped[rule] = None
            return
        given = iter(heads)
        match = Match(
            tuple([None if slot.is_open else next(given) for slot in equation.slots]),
            tuple([ledger.type_of[eclass] for eclass in classes]),
        )
        facts = tuple([self._holds(fact, classes[slot], match.heads[slot]) for fact, slot in equation.facts.items()])
        if (key := (equation, match, facts)) not in self.templates:
            self.templates[key] = self._template(rule, equation, match, facts)
        if (template := self.templates[key]) is not None:
            self._add(rule, template, root, classes)

    def _holds(self, fact: Fact, eclass: int, head: int | None) -> bool:
        match fact:
            case Within():
                return fact.holds_of(self.ledger.range(eclass))
            case MustBeExact():
                return head is not None and self.ledger.is_exact_head(head)
        return self.uses[eclass] == 1

    def _add(self, rule: Rule, template: Template, root: int, classes: list[int]) -> None:
        ledger, told = self.ledger, len(self.ledger.pending)
        for head, places, type in template.nodes:
            is_result = len(classes) == template.result
            entry = ledger.add(head, tuple([classes[i] for i in places]), type, rule.name, root if is_result else None)
            entry.preferred |= is_result and rule.preferred
            classes.append(ledger.canonical[entry.eclass])
        if not template.nodes:
            ledger.merge(root, classes[template.result])
            if rule.preferred:
                ledger.prefer(classes[template.result])
        if len(ledger.pending) > told:
            self.fired[rule.name] += 1
            self.rows[rule] += len(ledger.pending) - told
            self.added_to[rule, root] += 1

    def _template(self, rule: Rule, equation: Equation, match: Match, facts: Sequence[bool]) -> Template | None:
        ledger = self.ledger
        given: list[Head] = []
        for head, type in zip(match.heads, (ledger.types.values[number] for number in match.types), strict=True):
            if head is not None:
                given.append(ledger.heads.values[head])
            elif len(type.dtypes) == 1:
                given.append(Input(-1 - len(given), type.shape, type.dtypes[0]))  # it stands in for any tensor
            else:
                return None
        if (rewritten := equation.rewrite(given, facts)) is None:
            return None
        found, right = rewritten
        left = found[equation.roots[0]]
        rule.require_fit(left, right)
        if right.type != left.type or right is left:
            return None
        # A quotient that had to be exact still must be when a view or a gather has moved through it.
        exact = {ledger.heads.values[head] for head in match.heads if head is not None and ledger.is_exact_head(head)}
        places, nodes = {term: place for place, term in enumerate(found)}, []
        for term in walk([right], stop=places.__contains__):
            if term not in places:
                head = ledger.exact_head(term.head) if term.head in exact else ledger.heads(term.head)
                nodes.append((head, tuple(places[i] for i in term.operands), ledger.types(term.type)))
                places[term] = len(found) + len(nodes) - 1
        return Template(tuple(nodes), places[right])

    def result(self) -> EGraph:
        classes, positions = self.ledger.classes()
        roots = tuple(positions[self.class_of[root]] for root in self.graph.roots)
        stages = tuple((positions[self.class_of[term]], loops) for pin in self.graph.pins for term, loops in pin.stages)
        return EGraph(self.graph, classes, roots, stages, tuple(sorted(self.fired.items())))


def saturate(graph: Graph, rules: Sequence[Rule]) -> EGraph:
    """The forms of `graph` that `rules` reach. The first node of a class has only earlier classes as operands."""
    saturation = Saturation(graph, rules)
    saturation.run()
    for rule in saturation.stopped:
        if not rule.built_in:
            warnings.warn(
                f"rule {rule.name} at {rule.line} was still growing the e-graph after {saturation.rows[rule]} rows, "
                "and was stopped. The result is right, but a cheaper form may have been missed",
                RuntimeWarning,
                stacklevel=2,
            )
    return saturation.result()
