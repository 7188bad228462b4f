"""Errors that are egfuse's, and also of the types that callers of nvFuser catch."""

from collections.abc import Iterator
from contextlib import contextmanager

from egfuse.support.errors import Error, OutOfRange, user_line
from egfuse.validation import Mismatch


class Refused(Error, RuntimeError):
    """A definition or a call that cannot work."""


class Unsupported(Refused, NotImplementedError):
    """Something that nvFuser has and egfuse lacks, or a definition with nothing to run."""


class BadIndex(Refused, OutOfRange):
    """An index that is out of range."""


class BadArgument(Error, TypeError):
    """An argument of the wrong type."""


class Differs(Mismatch, AssertionError):
    """A result that is not the reference's."""


@contextmanager
def refusing(action: str, line: str | None = None) -> Iterator[None]:
    """Gives an `Error` one of these types, and says where it is from: `line`, or else the caller's."""
    try:
        yield
    except Mismatch:
        raise
    except Error as error:
        fallback = BadIndex if isinstance(error, OutOfRange) else Refused
        kind, here = type(error) if isinstance(error, Refused | BadArgument) else fallback, user_line()
        raise kind(f"{action} at {line or here}: {str(error).replace(f' at {here}:', ':')}") from None
