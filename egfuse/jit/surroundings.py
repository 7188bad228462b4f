"""What a Python function reads besides its arguments, so that `jit` can tell when a trace of it is out of date.

They are found in its bytecode: globals and closure variables, their attributes and their items at constant keys, and
the same for the user's functions among those. Where a small dict, list or tuple is used in any other way, all its items
count. Where an object is handed on whole, so does each attribute that the code takes of a value that cannot be told
from the bytecode, such as a local variable. Nothing is looked for inside libraries.
"""

import dis
import inspect
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from operator import getitem
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

_CONTAINERS = (dict, OrderedDict, defaultdict, list, tuple)  # another subclass may compute its items
_MOST_ITEMS = 64  # of one; each is looked at in every call


class Read(NamedTuple):
    again: Callable[[], object]
    value: object


class _Step(NamedTuple):
    get: Callable[[Any, Any], object]
    key: Any


class _Path(NamedTuple):
    """Such as `config.layers[0]`."""

    name: str | None  # None: it starts at the result of an expression
    is_global: bool
    steps: list[_Step]


def has_changed(reads: Iterable[Read]) -> bool:
    """It runs at every call."""
    try:
        for again, value in reads:
            if again() is not value:
                return True
    except (AttributeError, LookupError, ValueError):  # it has been deleted
        return True
    return False


class Surroundings:
    """Those of `function`, and of the functions among `arguments`, as they are now."""

    def __init__(self, function: Callable[..., Any], arguments: Iterable[object]) -> None:
        self.asks_types = False  # `type` is called somewhere, which no tensor can answer as a number does
        self._package = _package(getattr(function, "__module__", ""))
        self._reads: dict[tuple[int, object], Read] = {}
        self._contents: list[list[Read]] = []  # of each container whose items all count
        self._handed_on: list[object] = []
        self._loose: set[tuple[_Step, ...]] = set()  # the paths that could start at any of those
        self._waiting: list[Any] = [function, *(value for value in arguments if isinstance(value, FunctionType))]
        seen: dict[object, object] = {}
        while self._waiting:
            value = self._waiting.pop()
            key = (id(value.__self__), value.__func__) if isinstance(value, MethodType) else id(value)
            if key not in seen:
                seen[key] = value
                self._visit(value)

    def unchanged(self) -> tuple[Read, ...]:
        """After a trace, it leaves out what the function itself changes, such as a count of its calls."""
        groups = [*([read] for read in self._reads.values()), *self._contents]
        return tuple(read for group in groups if not has_changed(group) for read in group)

    def _visit(self, value: Any) -> None:
        match value:
            case _ if type(value) in _CONTAINERS:
                self._watch_items(value)
            case MethodType(__func__=FunctionType() as function):
                self._scan(function, dict.fromkeys(function.__code__.co_varnames[:1], value.__self__))
            case partial():
                self._waiting += [value.func, *value.args, *value.keywords.values()]
            case _ if (inner := inspect.getattr_static(value, "__wrapped__", None)) is not None:
                self._waiting.append(inner)
            case _ if isinstance(call := inspect.getattr_static(type(value), "__call__", None), FunctionType):
                self._waiting.append(MethodType(call, value))
        if isinstance(value, FunctionType):
            self._scan(value, {})
        elif not isinstance(value, (MethodType, str, int, float, *_CONTAINERS)):
            self._handed_on.append(value)
            for steps in self._loose:
                self._follow(value, steps)

    def _scan(self, function: FunctionType, bound: Mapping[str, object]) -> None:
        if self._is_library(function.__globals__):
            return
        self._waiting += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, is_global, steps in _paths(function.__code__):
            if is_global:
                self.asks_types |= name == "type"
                self._follow(function.__globals__, [_Step(getitem, name), *steps])
            elif name in cells:
                self._follow(cells[name], [_Step(getattr, "cell_contents"), *steps])
            elif name and name in bound:
                self._follow(bound[name], steps)
            elif steps and steps[0].get is getattr and (loose := tuple(steps)) not in self._loose:
                self._loose.add(loose)
                for holder in self._handed_on:
                    self._follow(holder, loose)
        if "super" in function.__code__.co_names:
            for instance in bound.values():
                for base, name in product(type(instance).__mro__, function.__code__.co_names):
                    self._follow_method(instance, vars(base).get(name))

    def _watch_items(self, container: Any) -> None:
        if len(container) > _MOST_ITEMS:
            return
        items = list(container.items() if isinstance(container, dict) else enumerate(container))
        self._waiting += [item for _, item in items]
        if not isinstance(container, tuple):
            length = Read(partial(len, container), len(items))  # Python has one object for each int this small
            self._contents.append(
                [length, *(Read(_reader(container, _Step(getitem, key)), item) for key, item in items)]
            )

    def _follow(self, holder: Any, steps: Sequence[_Step]) -> None:
        start = holder
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # it is not there, or not yet
            for get, key in steps:
                if not _is_stored(holder, _Step(get, key)):
                    if get is getattr:
                        self._follow_method(holder, inspect.getattr_static(holder, key))
                    break
                value = (again := _reader(holder, _Step(get, key)))()
                if isinstance(value, ModuleType) and self._is_library(vars(value)):
                    return
                self._reads[id(holder), key] = Read(again, value)
                if callable(value):
                    self._waiting.append(value)
                holder = value
        if holder is not start or not steps:
            self._waiting.append(holder)

    def _follow_method(self, holder: Any, found: object) -> None:
        match found:
            case FunctionType():
                self._waiting.append(MethodType(found, holder))
            case classmethod():
                self._waiting.append(MethodType(found.__func__, holder if isinstance(holder, type) else type(holder)))
            case staticmethod():
                self._waiting.append(found.__func__)
            case _ if callable(found):  # such as a jitted function that is an attribute of a class
                self._waiting.append(found)

    def _is_library(self, variables: Mapping[str, Any]) -> bool:
        """`variables` are a module's."""
        package = _package(variables.get("__name__"))
        is_installed = package in sys.stdlib_module_names or "-packages/" in str(variables.get("__file__"))
        return package == "egfuse" or (is_installed and package != self._package)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _reader(holder: Any, step: _Step) -> Callable[[], object]:
    if step.get is getitem and isinstance(holder, defaultdict):
        return partial(holder.get, step.key)  # or looking would add the key
    return partial(step.get, holder, step.key)


def _is_stored(holder: object, step: _Step) -> bool:
    """Whether taking `step` only finds a value, and runs none of the user's code to make one."""
    if step.get is getitem:
        return type(holder) in _CONTAINERS
    if step.key == "cell_contents":
        return True
    found = inspect.getattr_static(holder, step.key)
    is_own = not isinstance(holder, type) and step.key in getattr(holder, "__dict__", ())
    return is_own or isinstance(found, MemberDescriptorType) or not hasattr(type(found), "__get__")


@lru_cache(maxsize=256)
def _paths(code: CodeType) -> tuple[_Path, ...]:
    paths: list[_Path] = []
    steps: list[_Step] = []
    for instruction in _instructions(code):
        operation, value = instruction.opname, instruction.argval
        if instruction.is_jump_target:  # as in `(a if flag else b).eps`
            paths.append(_Path(None, False, steps := []))
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(_Step(getattr, value))
        elif operation in ("LOAD_CONST", "LOAD_SMALL_INT") and isinstance(value, str | int):
            steps.append(_Step(getitem, value))
        elif operation not in ("BINARY_SUBSCR", "EXTENDED_ARG"):
            steps, name = [], None
            if operation in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in operation:
                *others, name = value if isinstance(value, tuple) else (value,)  # one instruction may load two
                paths += [_Path(other, False, []) for other in others]
            paths.append(_Path(name, operation == "LOAD_GLOBAL", steps))
    return tuple(path for path in paths if path.name or path.steps)


def _instructions(outermost: CodeType) -> Iterator[dis.Instruction]:
    """Those of inner functions and comprehensions too."""
    codes = [outermost]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        yield from dis.get_instructions(code)
