"""Captured state: all that a function can read besides its arguments, so that `jit` knows when a trace is stale.

A value gets into a function through a global, a closure variable, a default, `self` or a static argument. Each such
use is followed as far as the bytecode spells it out, and each step is watched. For `x * config.gains[0]` the guard is:

    if c0[c1] is not c2 or c2.gains is not c3 or c3[c4] is not c5: return MISS

The value at the end may be used in any way, so all of it must be understood. It may be:

- stateless, as numbers and the functions of `math` are
- a Python function or method, which is examined in turn
- a tuple, or a small list or dict, of such values
- a plain object, of which each attribute counts that any of the functions names
- an array, if a traced one can stand in for it

Anything else is an obstacle, and the function must be traced at each call.
"""

import builtins
import dataclasses
import inspect
import sys
from abc import ABC
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Generic

import numpy as np

from egfuse.graph.tensor import Tensor
from egfuse.jit.arguments import is_array, is_static, key_of
from egfuse.jit.bytecode import Step, Use, summarize
from egfuse.jit.containers import refill
from egfuse.jit.dialects import NUMPY, dialect_of
from egfuse.jit.guards import Guard, Site
from egfuse.jit.stateless import MODULES, is_named_tuple, is_stateless
from egfuse.runtime.arrays import library_of
from egfuse.runtime.calls import MISS

_MOST_ITEMS = 64  # of a container that can change; each is looked at in every call
_MOST_VALUES = 1000  # functions, containers and objects; beyond that a guard costs as much as a trace
_IMMUTABLE_TYPE = 1 << 8  # `Py_TPFLAGS_IMMUTABLETYPE`, which no class statement sets
_LIBRARIES = {*sys.stdlib_module_names, *MODULES, "jax", "cupy"}  # a warning names the line that calls into them
_OF_DEFAULT_DTYPE = ("arange", "empty", "eye", "finfo", "full", "linspace", "ones", "tensor", "zeros")  # in `torch`
_DICTS = (dict, OrderedDict)
_PLAIN_BASES = {object, SimpleNamespace, ModuleType, FunctionType, ABC, Generic}  # no state but attributes
_NO_OPERATORS = {"__init__", "__new__", "__post_init__", "__getstate__", "__setstate__", "__replace__", "__wrapped__"}

# The operations and names by which code can tell that two arguments are one array, change a list or a dict, and
# take an attribute that it does not name or that is absent.
_COMPARING = {"IS_OP", "CONTAINS_OP", "BUILD_SET", "SET_ADD", "BUILD_MAP", "MAP_ADD"}
_COMPARING |= {"is_", "is_not", "contains", "set", "frozenset", "dict", "OrderedDict", "index", "count"}
_MUTATING = {*dir(list), *dir(OrderedDict)} - {"copy", "count", "get", "index", "items", "keys", "values"}
_MUTATING |= {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "IN_PLACE", "getattr"}
_MUTATING |= {"setitem", "delitem", "iadd", "iconcat", "imul", "ior"}  # of `operator`
_REFLECTING = {"PUSH_EXC_INFO", "MATCH_CLASS", "getattr", "hasattr", "format", "format_map", "type", "__class__"}


class Captured:
    """What `function` and the static values among its `arguments` capture, as it is now.

    The site of a value is None under `pure=True`, where nothing is watched or refused.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], is_pure: bool) -> None:
        self.guard = Guard()
        self.obstacle: Site | None = None
        self.arrays: list[tuple[Any, Site]] = []
        self.taken: dict[int, dict[Any, Any]] = {}  # by the id of a holder: the items or attributes that were followed
        self.calls_type = False  # which no tensor can answer as an array or a number does
        self.names_array_class = self._names_default_dtype = False
        self._used: set[str] = set()  # the names of operations, attributes and built-in functions
        self._seen: dict[object, object] = {}
        self._waiting: list[tuple[Any, Site | None]] = []
        self._copies: list[tuple[Any, Any]] = []  # of each list and dict that is watched
        self._objects: list[tuple[Any, Site | None]] = []
        self._for_errors: list[Callable[[], None]] = []  # these uses wait, since a trace that fails is not kept
        self._arguments, self._setting = arguments, None if is_pure else Site("a default dtype")
        for value in (function, *filter(is_static, arguments)):
            self._add(value, None if is_pure else Site(getattr(value, "__name__", type(value).__name__)))
        while self._waiting:
            self._visit(*self._waiting.pop(0))
            while self._for_errors and "PUSH_EXC_INFO" in self._used:  # an error may be caught
                self._for_errors.pop()()
            for value, site in () if self._waiting or self.obstacle else self._objects:  # more may have been named
                self._visit_attributes(value, site)

    @property
    def compares_identity(self) -> bool:
        return bool(self._used & _COMPARING)

    @property
    def compared_arrays(self) -> set[int]:
        """The ids of the captured arrays, if the code could tell that an argument is one of them."""
        may_tell = self.compares_identity or "IS_CAPTURED" in self._used
        return {id(array) for array, _ in self.arrays if may_tell}

    def names(self, names: Iterable[str]) -> bool:
        """Whether the code takes an attribute, or an item such as a global, of one of these names."""
        return any(name in self._used or any(name in parts for parts in self.taken.values()) for name in names)

    @property
    def may_write(self) -> bool:
        """Whether the code might change a list or a dict that is watched."""
        return bool(self._copies and self._used & _MUTATING)

    def watch_default_dtypes(self, has_only_floats: bool) -> None:
        """They decide dtypes of a trace, although the function does not name them. Asking PyTorch takes 70 ns."""
        torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
        matters = self._names_default_dtype or not has_only_floats
        if torch and matters and any(isinstance(value, torch.Tensor) for value in self._arguments):
            self.guard.add(self._setting, "{}() is not {}", torch.get_default_dtype, torch.get_default_dtype())
        if jax and any(isinstance(value, jax.Array) for value in self._arguments):
            self.guard.add(self._setting, "{}.jax_enable_x64 != {}", jax.config, jax.config.jax_enable_x64)

    def watch_arrays(self, names_device: bool) -> None:
        """What a trace takes for granted of the captured arrays, and of the device of the first argument."""
        for array, site in self.arrays:
            self.guard.add(site, "{}({}) != {}", key_of, array, key_of(array))
        if identities := self.compared_arrays:
            self.guard.add(self.arrays[0][1], "not {}.isdisjoint(map(id, arguments))", identities)
        first = next((n for n, value in enumerate(self._arguments) if is_array(value)), None)
        if first is not None and (names_device or self.arrays) and dialect_of(self._arguments[first]) is not NUMPY:
            condition = f"arguments and arguments[{first}].device != {{}}"
            self.guard.add(Site("a device"), condition, self._arguments[first].device)

    def undo_writes(self) -> None:
        for container, copy in self._copies:
            refill(container, copy)

    def _refuse(self, site: Site | None) -> None:
        self.obstacle = self.obstacle or site

    def _add(self, value: Any, site: Site | None) -> None:
        torch = sys.modules.get("torch")
        self.names_array_class |= value is np.ndarray or value is getattr(torch, "Tensor", MISS)
        self._names_default_dtype |= any(value is getattr(torch, name, MISS) for name in _OF_DEFAULT_DTYPE)
        identity = (id(value.__self__), id(value.__func__)) if type(value) is MethodType else id(value)
        if len(self._seen) > _MOST_VALUES:
            self._refuse(site)
        elif (key := (identity, site is None)) not in self._seen and not is_stateless(value):
            self._seen[key] = value
            self._waiting.append((value, site))

    def _visit(self, value: Any, site: Site | None) -> None:
        kind: type = type(value)
        parts: list[object] = []
        if kind.__module__ == "egfuse.jit.jitted":
            self._add(value._function, None if value._is_pure else site)
        elif kind is MethodType and type(value.__func__) is FunctionType and value.__func__.__code__.co_argcount:
            self._visit_function(value.__func__, site, value.__self__)
        elif kind is MethodType:
            parts = [value.__func__, value.__self__]
        elif is_array(value) and site is not None:
            self.arrays.append((value, site))
        elif library_of(kind) is not None or issubclass(kind, Tensor):
            self._refuse(site)
        elif kind is partial:
            parts = [value.func, value.args, value.keywords]
        elif kind in (tuple, frozenset) or is_named_tuple(kind):
            parts = list(value)
        elif kind is list and len(value) <= _MOST_ITEMS:
            self.guard.add(site, "len({}) != {}", value, len(value))
            parts = [self._item(value, position, site) for position in range(len(value))]
        elif kind in _DICTS and len(value) <= _MOST_ITEMS:
            self.guard.add(site, "[*{}] != {}", value, list(value))
            parts = [*value, *(self._item(value, key, site) for key in value)]
        else:
            self._objects.append((value, site))
            if kind is FunctionType:
                self._visit_function(value, site)
        if kind in (list, *_DICTS) and len(value) <= _MOST_ITEMS and site is not None:
            self._copies.append((value, value.copy()))
        for part in parts:
            self._add(part, site)

    def _visit_function(self, function: FunctionType, site: Site | None, instance: object = None) -> None:
        code, namespace = function.__code__, function.__globals__
        is_library = str(namespace.get("__name__")).partition(".")[0] in _LIBRARIES
        if is_library and (self.obstacle or site is None):
            return

        def at(text: str, line: int = code.co_firstlineno) -> Site | None:
            return site if site is None or (is_library and site.line) else Site(text, code.co_filename, line)

        summary = summarize(code)
        self._used |= summary.attributes | summary.operations
        for name in ("__code__", "__defaults__", "__kwdefaults__"):  # a notebook's autoreload assigns to them
            if (value := getattr(function, name)) is not None:
                self.guard.add(at(code.co_name), f"{{}}.{name} is not {{}}", function, value)
                self._add(None if value is code else value, at(f"a default of {code.co_name}"))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

        def visit(use: Use) -> None:
            scope, name, steps = use.scope, use.name, use.steps
            here = at(name + "".join(f".{s}" if isinstance(s, str) else f"[{s[0]!r}]" for s in steps), use.line)
            if scope == "global" and name in namespace:
                self._follow(self._item(namespace, name, here), steps, here)
            elif scope == "global":
                self.guard.add(here, "{} in {}", name, namespace)
                self._used.add(name)
                self.calls_type |= name == "type" and not is_library
                self._follow(vars(builtins).get(name), steps, here)
            elif scope == "cell":
                self._follow(cells[name], ["cell_contents", *steps], here)
            elif scope == "self":
                self._follow(instance, steps, here)
            elif scope == "import" and name in MODULES and name in sys.modules:
                self._add(sys.modules[name], here)
            else:
                self._refuse(here)

        for use in summary.uses:
            if use.is_for_error:
                self._for_errors.append(partial(visit, use))
            else:
                visit(use)

    def _item(self, container: Any, key: object, site: Site | None) -> Any:
        self.guard.add(site, "{}[{}] is not {}", container, key, container[key])
        self.taken.setdefault(id(container), {})[key] = container[key]
        return container[key]

    def _attribute(self, holder: Any, name: str, site: Site | None) -> Any:
        """A stored attribute or a method, or `MISS` if it is absent or code would be run to make it."""
        if _is_constant_module(holder):
            return getattr(holder, name, None)
        found = inspect.getattr_static(holder, name, MISS)
        is_computed = hasattr(type(found), "__get__") and type(found).__module__ != "egfuse.jit.jitted"
        is_method = type(found) in (FunctionType, classmethod, staticmethod)
        if is_computed and not (is_method or type(found) is MemberDescriptorType or name == "cell_contents"):
            return MISS
        if found is MISS or type(type(holder).__getattribute__) is FunctionType:
            return MISS
        try:
            value = getattr(holder, name)
        except (AttributeError, ValueError):  # an empty slot or cell
            return MISS
        differs = "!=" if type(value) is MethodType else "is not"  # a method is bound anew each time
        self.guard.add(site, f"{{}}.{name} {differs} {{}}", holder, value)
        self.taken.setdefault(id(holder), {})[name] = value
        return value

    def _follow(self, holder: Any, steps: Iterable[Step], site: Site | None) -> None:
        """Takes the steps that only find a stored value, and adds what they lead to."""
        for step in steps:
            if is_stateless(holder):
                return
            if is_array(holder):
                break
            if isinstance(step, str):
                value = self._attribute(holder, step, site)
            else:
                value = self._item(holder, *step, site) if _has_item(holder, *step) else MISS
            if value is MISS:
                break
            holder = value
        self._add(holder, site)

    def _visit_attributes(self, value: Any, site: Site | None) -> None:
        """Those that the code could take of an object or a module, wherever it is handed."""
        kind, reflects = type(value), self._used & _REFLECTING
        classes = [base for base in kind.__mro__ if base not in _PLAIN_BASES]
        if any(base.__flags__ & _IMMUTABLE_TYPE for base in classes) or (classes and reflects):
            return self._refuse(site)  # it is native or a class, or any of its methods may be called
        own = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
        members = [member for namespace in (own, *map(vars, classes)) for member in namespace.items()]
        names = {name for name, member in members if name in self._used or _is_operator(name, member)}
        if _is_constant_module(value) and not reflects:
            names = self._used.intersection(dir(value))
        elif reflects or kind is SimpleNamespace:
            self.guard.add(site, "len({}.__dict__) != {}", value, len(own))
            names.update(own)
        elif dataclasses.is_dataclass(kind):  # `==` and `repr` read all the fields
            names.update(field.name for field in dataclasses.fields(kind))
        for name in sorted(names):
            if name.startswith("__getattr") or (found := self._attribute(value, name, site)) is MISS:
                return self._refuse(site)
            self._add(found, site)


def _has_item(holder: Any, key: Any) -> bool:
    if type(holder) in (list, tuple):
        return type(key) is int and -len(holder) <= key < len(holder)
    return type(holder) in _DICTS and not isinstance(key, slice) and key in holder


def _is_constant_module(value: object) -> bool:
    return type(value) is ModuleType and value.__name__ in MODULES


def _is_operator(name: str, member: Any) -> bool:
    """Whether it is a special method, which runs without being named. Those that `dataclass` writes do not count."""
    is_special = name[:2] == name[-2:] == "__" and name not in _NO_OPERATORS
    if not (is_special and (callable(member) or type(member) in (classmethod, property))):
        return False
    code = getattr(inspect.unwrap(member), "__code__", None)
    return code is None or not code.co_qualname.startswith("__create_fn__")
