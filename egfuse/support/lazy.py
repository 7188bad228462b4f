"""Facts about an object that are worked out when they are first asked for, and kept in it."""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast, overload

Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])


class cached_property(functools.cached_property[Value]):  # noqa: TID251
    """Python 3.11's takes one lock for all instances, on which two threads can deadlock, and a forked child hang."""

    @overload
    def __get__(self, instance: None, owner: type[Any] | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type[Any] | None = None) -> Value: ...
    def __get__(self, instance: object, owner: type[Any] | None = None) -> Any:
        if instance is None:
            return self
        attributes: dict[Any, Any] = instance.__dict__
        return attributes.setdefault(self.attrname, self.func(instance))


def cached_on_first(function: Function) -> Function:
    """Like `functools.cache`, but the first argument keeps the results, so they are freed with it."""
    name = f"{function.__module__}.{function.__qualname__}"

    @functools.wraps(function)
    def cached(owner: object, *others: object) -> Any:
        try:
            return owner.__dict__[name][others]
        except KeyError:
            pass
        return owner.__dict__.setdefault(name, {}).setdefault(others, function(owner, *others))

    return cast(Function, cached)
