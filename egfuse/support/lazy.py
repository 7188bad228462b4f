"""Attributes that are worked out when they are first read."""

import functools
from typing import Any, Self, TypeVar, overload

Value = TypeVar("Value")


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
