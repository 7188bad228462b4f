"""Reads the text of an extent, a stride or an index.

sum     = product {("+" | "-") product}
product = factor {("*" | "//" | "%") factor}
factor  = {"-"} (number | name | "(" sum ")" | "min(" sum "," sum ")")
"""

import re
import reprlib
from functools import lru_cache
from itertools import islice

from egfuse.ir.extents import require_plain, symbol
from egfuse.ir.index import Coordinate, Expr, Index, divide, interval, minimum, terms_of, total, variables
from egfuse.ir.limits import MAX_DEPTH, MAX_LENGTH
from egfuse.support.errors import Error

_TOKEN = re.compile(r"\w+|//|\S", re.ASCII)
_LARGEST = 2**63 - 1
_MOST_TOKENS = 4 * MAX_LENGTH  # enough for any expression within the limits, as it is saved
_GROWTH = 32  # A few characters can multiply out to very many. This keeps time and memory in proportion to the file.


@lru_cache(maxsize=1024)
def parse(text: str, rank: int) -> Index:
    """An expression over symbols, and the coordinates `i0`, `i1`, ... of `rank` axes."""
    parser = _Parser(text, rank)
    index = parser.sum(0)
    parser.expect("")
    return index


def require_fit(number: int) -> None:
    if abs(number) > _LARGEST:
        raise Error(f"{reprlib.repr(number)} does not fit 64 bits")


class _Parser:
    def __init__(self, text: str, rank: int) -> None:
        tokens = [match[0] for match in islice(_TOKEN.finditer(text), _MOST_TOKENS + 1)]
        if len(tokens) > _MOST_TOKENS:
            raise Error(f"an expression has at most {MAX_LENGTH:,} names, numbers and operators")
        self._text, self._rank, self._tokens = text, rank, ["", *reversed(tokens)]
        self._longest = self._work_left = _GROWTH * len(self._tokens)

    def expect(self, token: str) -> None:
        if self._tokens.pop() != token:
            raise self._malformed()

    def sum(self, depth: int) -> Index:
        if depth > 2 * MAX_DEPTH:  # as in `((a + b) // c)`
            raise Error(f"an expression nests its parentheses at most {2 * MAX_DEPTH} deep")
        parts = [self._product(depth)]
        while sign := self._accept("+", "-"):
            parts.append(self._product(depth) * (1 if sign == "+" else -1))
        return self._checked(total(parts)) if len(parts) > 1 else parts[0]

    def _product(self, depth: int) -> Index:
        left = self._factor(depth)
        while operator := self._accept("*", "//", "%"):
            right = self._factor(depth)
            if operator == "*":
                self._spend(len(terms_of(left)) * len(terms_of(right)))
                left = self._checked(left * right)
            elif interval(right)[1] < 1 or any(isinstance(v, Coordinate) for v in variables(right)):
                raise Error(f"the divisor {right} is not a positive extent")
            else:
                left = self._checked(divide(left, right)[operator == "%"])
        return left

    def _factor(self, depth: int) -> Index:
        sign = 1
        while self._accept("-"):
            sign = -sign
        token = self._tokens.pop()
        if token == "(":
            value = self.sum(depth + 1)
            self.expect(")")
        elif token == "min" and self._accept("("):
            first = self.sum(depth + 1)
            self.expect(",")
            value = self._checked(minimum(first, self.sum(depth + 1)))
            self.expect(")")
        else:
            value = self._leaf(token)
        return value * sign

    def _leaf(self, token: str) -> Index:
        if re.fullmatch("[0-9]{1,99}", token):
            require_fit(number := int(token))
            return number
        if re.fullmatch("i[0-9]{1,9}", token):
            if int(token[1:]) >= self._rank:
                raise Error(f"there is no coordinate {token} here")
            return Coordinate(int(token[1:])).expr
        if not token[:1].isalpha():
            raise self._malformed()
        return symbol(token)

    def _accept(self, *tokens: str) -> str | None:
        return self._tokens.pop() if self._tokens[-1] in tokens else None

    def _checked(self, index: Index) -> Index:
        for atoms, scale in terms_of(index).items():
            require_fit(scale)
            self._spend(1 + len(atoms))
        require_plain(index)
        if isinstance(index, Expr) and index.length > self._longest:
            raise self._overgrown()
        return index

    def _spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise self._overgrown()

    def _malformed(self) -> Error:
        return Error(f"{self._text[:80]!r} is not an index expression")

    def _overgrown(self) -> Error:
        return Error(f"{self._text[:80]!r} grows too much when it is multiplied out")
