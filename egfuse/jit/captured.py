"""Captured state: all that a function can read besides its arguments, so that `jit` knows when a trace is stale.

A value gets into a function through a global, a closure variable, a default, `self` or a static argument. Each such
use is followed as far as the bytecode spells it out, and each step is watched. For `x * config.gains[0]` the guard is:

    if c0[c1] is not c2 or c2.gains is not c3 or c3[c4] is not c5: return MISS

The value at the end may be used in any way, so all of it must be understood: it is stateless, or a small container of
such values, or a Python function, which is examined in turn, or a plain object. Of an object, every attribute counts
that any of the functions names. Anything else is an obstacle, and the function must be traced at each call.
"""

import builtins
import dataclasses
import enum
import inspect
import sys
from abc import ABC, ABCMeta
from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Generic

import numpy as np

from egfuse.graph.tensor import Tensor
from egfuse.jit.bytecode import summarize
from egfuse.jit.guards import Conditions, Site
from egfuse.jit.leaves import is_static
from egfuse.jit.stateless import MODULES, is_stateless
from egfuse.runtime.arrays import library_of
from egfuse.runtime.calls import MISS

_MOST_ITEMS = 64  # of a container that can change; each is looked at in every call
_MOST_VALUES = 1000  # functions, containers and objects; beyond that a guard costs as much as a trace
_IMMUTABLE_TYPE = 1 << 8  # `Py_TPFLAGS_IMMUTABLETYPE`, which no class statement sets
_LIBRARIES = {*sys.stdlib_module_names, *MODULES, "jax", "cupy"}  # a warning names the line that calls into them
_DICTS = (dict, OrderedDict, defaultdict)
_FIELDS = (MemberDescriptorType, type(namedtuple("Record", "field").field))  # type: ignore[attr-defined]
_PLAIN_BASES = {object, SimpleNamespace, ModuleType, FunctionType, tuple, int, float, str, type, ABC, ABCMeta, Generic}
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__"}
_NEVER_CALLED = {"__class_getitem__", "__init_subclass__", "__getstate__", "__setstate__", "__reduce__", "__del__"}
_MUTATORS = {*dir(list), *dir(OrderedDict), "setitem", "delitem"} - {
    "copy",
    "count",
    "get",
    "index",
    "items",
    "keys",
    "values",
}


class Captured:
    """What `function` and the static values among its `arguments` capture, as it is now."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[object], is_pure: bool) -> None:
        self.obstacle: Site | None = None
        self.conditions = Conditions()
        self.asks_types = False  # `type` is called, which no tensor can answer as a number does
        self._names: set[str] = set()  # of the attributes and the built-in functions that are used
        self._operations: set[str] = set()
        self._names_array_class = False
        self._seen: dict[object, object] = {}
        self._waiting: list[tuple[Any, Site | None]] = []  # with no site under `pure=True`, where nothing is watched
        self._objects: list[tuple[Any, Site | None]] = []
        # These settings decide the dtypes of a trace, although the function does not name them.
        setting = None if is_pure else Site("a default dtype", "", 0)
        if (torch := sys.modules.get("torch")) and any(isinstance(value, torch.Tensor) for value in arguments):
            self.conditions.add(setting, "{}() is not {}", torch.get_default_dtype, torch.get_default_dtype())
        if (jax := sys.modules.get("jax")) and any(isinstance(value, jax.Array) for value in arguments):
            self.conditions.add(setting, "{}.jax_enable_x64 != {}", jax.config, jax.config.jax_enable_x64)
        for catches in (False, True):  # what goes into an error matters only if some code turns out to catch errors
            self._catches, self._seen, self._objects = catches, {}, []
            for value in (function, *filter(is_static, arguments)):
                self._add(value, None if is_pure else Site(getattr(value, "__name__", type(value).__name__), "", 0))
            self._visit_all()
            if self.obstacle or "PUSH_EXC_INFO" not in self._operations:
                break

    def _visit_all(self) -> None:
        while self._waiting:
            waiting, self._waiting = self._waiting, []
            for value, site in waiting:
                self._visit(value, site)
            for value, site in () if self._waiting else self._objects:  # again, as more attributes have been named
                if not self.obstacle and len(self._seen) <= _MOST_VALUES:
                    self._visit_attributes(value, site)

    @property
    def asks_array_types(self) -> bool:
        """Whether the code might test `type(x) is np.ndarray`, which is false of a tensor."""
        return self.asks_types and self._names_array_class

    @property
    def compares_identity(self) -> bool:
        """Whether the code might tell that two arguments are one array: by `is`, or as keys."""
        by_operation = self._operations & {"IS_OP", "CONTAINS_OP", "BUILD_SET", "SET_ADD", "BUILD_MAP", "MAP_ADD"}
        return bool(by_operation or self._names & {"id", "is_", "is_not", "set", "frozenset", "dict", "index", "count"})

    @property
    def may_write(self) -> bool:
        """Whether the code might change something that is watched."""
        in_items = (
            self._operations & {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "IN_PLACE"} or self._names & _MUTATORS
        )
        has_items = any(type(value) in (*_DICTS, list) for value in self._seen.values())
        return bool(self._operations & {"STORE_OUTSIDE", "STORE_ATTR", "DELETE_ATTR"} or (in_items and has_items))

    def _refuse(self, site: Site | None) -> None:
        self.obstacle = self.obstacle or site

    def _add(self, value: Any, site: Site | None) -> None:
        self._names_array_class |= _is_array_class(value)
        identity = (id(value.__self__), id(value.__func__)) if type(value) is MethodType else id(value)
        if (key := (identity, site is None)) not in self._seen and not is_stateless(value):
            self._seen[key] = value
            if len(self._seen) > _MOST_VALUES:
                self._refuse(site)
            else:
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
        elif kind in (staticmethod, classmethod):
            parts = [value.__func__]
            if kind is classmethod:
                self._names.add("__class__")
        elif library_of(kind) is not None or issubclass(kind, Tensor):
            self._refuse(site)
        elif kind is partial:
            parts = [value.func, value.args, value.keywords]
        elif kind in (tuple, frozenset):
            parts = list(value)
        elif kind is list and len(value) <= _MOST_ITEMS:
            self.conditions.add(site, "len({}) != {}", value, len(value))
            parts = [self._item(value, position, site) for position in range(len(value))]
        elif kind in _DICTS and len(value) <= _MOST_ITEMS:
            self.conditions.add(site, "[*{}] != {}", value, list(value))
            parts = [*value, *(self._item(value, key, site) for key in value), getattr(value, "default_factory", None)]
        else:
            self._objects.append((value, site))
            if kind is FunctionType:
                self._visit_function(value, site)
            elif issubclass(kind, tuple | enum.EnumType):
                parts = list(value)
            elif issubclass(kind, type) and dataclasses.is_dataclass(value):
                parts = [x for f in dataclasses.fields(value) for x in (f.default, f.default_factory)]
                parts = [part for part in parts if part is not dataclasses.MISSING]
        for part in parts:
            self._add(part, site)

    def _visit_function(self, function: FunctionType, site: Site | None, *instance: object) -> None:
        code, package = function.__code__, str(function.__globals__.get("__name__")).partition(".")[0]
        is_library = package in _LIBRARIES
        if is_library and (self.obstacle or site is None):
            return

        def at(text: str, line: int) -> Site | None:
            return site if site is None or (is_library and site.line) else Site(text, code.co_filename, line)

        summary = summarize(code, with_errors=self._catches)
        self._names |= summary.attributes
        self._operations |= summary.operations
        for name in ("__code__", "__defaults__", "__kwdefaults__"):  # a notebook's autoreload assigns to them
            if (value := getattr(function, name)) is not None:
                self.conditions.add(at(code.co_name, code.co_firstlineno), f"{{}}.{name} is not {{}}", function, value)
                self._add(None if value is code else value, at(f"a default of {code.co_name}", code.co_firstlineno))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for scope, name, line, steps in summary.uses:
            here = at(name + "".join(f".{s}" if isinstance(s, str) else f"[{s[0]!r}]" for s in steps), line)
            if scope == "global" and name in function.__globals__:
                self._follow(self._item(function.__globals__, name, here), steps, here)
            elif scope == "global":
                self.conditions.add(here, "{} in {}", name, function.__globals__)
                self._names |= {name, "__class__"} if name == "type" else {name}
                self.asks_types |= name == "type" and not is_library
                self._follow(vars(builtins).get(name), steps, here)
                self._add(instance if name == "super" else None, here)
            elif scope == "cell" and name == "__class__" and not steps:
                continue  # `super()` names it
            elif scope == "cell":
                self._follow(cells[name], ["cell_contents", *steps], here)
            elif scope == "first":
                for value in instance:
                    self._follow(value, steps, here)
            elif scope == "import" and name in MODULES and name in sys.modules:
                self._add(sys.modules[name], here)
            else:
                self._refuse(here)

    def _item(self, container: Any, key: object, site: Site | None) -> Any:
        absent = "{1} not in {0} or " if type(container) is defaultdict else ""  # or looking would add the key
        self.conditions.add(site, absent + "{0}[{1}] is not {2}", container, key, container[key])
        return container[key]

    def _follow(self, holder: Any, steps: Iterable[str | tuple[Any]], site: Site | None) -> None:
        """Takes the steps that only find a stored value, and adds what they lead to."""
        for step in steps:
            if is_stateless(holder):
                return
            if isinstance(step, tuple):
                is_sequence = type(holder) in (list, tuple) and type(step[0]) is int
                if not (-len(holder) <= step[0] < len(holder) if is_sequence else _has_key(holder, step[0])):
                    break
                holder = self._item(holder, step[0], site)
            elif _is_constant_module(holder):
                holder = getattr(holder, step, None)
            elif (value := _stored(holder, step)) is not MISS:
                differs = "!=" if type(value) is MethodType else "is not"  # a method is bound anew each time
                self.conditions.add(site, f"{{}}.{step} {differs} {{}}", holder, value)
                holder = value
            else:
                break
        self._add(holder, site)

    def _visit_attributes(self, value: Any, site: Site | None) -> None:
        """Those that the code could take of an object, a class or a module, wherever it is handed."""
        kind, is_class = type(value), issubclass(type(value), type)
        classes = [c for c in (*(value.__mro__ if is_class else ()), *kind.__mro__) if not _is_plain(c)]
        own = [] if is_class or not kind.__dictoffset__ else [object.__getattribute__(value, "__dict__")]
        namespaces: list[Mapping[str, Any]] = [*own, *map(vars, classes)]
        if _is_constant_module(value) and not self._takes_any_attribute():
            for name in sorted(self._names.intersection(dir(value))):
                self._add(getattr(value, name, None), site)
            return
        is_native = any(c.__flags__ & _IMMUTABLE_TYPE for c in classes)  # its state is hidden
        if is_native or any("__getattr__" in names or "__getattribute__" in names for names in namespaces):
            return self._refuse(site)
        if "__class__" in self._names and not is_class and not _is_plain(kind):
            self._add(kind, site)
        # The generated methods of a record or an enum, such as `==`, read all its fields and nothing else.
        is_record = any(names.keys() & {"__dataclass_fields__", "_fields", "_member_map_"} for names in namespaces)
        takes_all = self._takes_any_attribute()
        minds_absence = takes_all or bool(self._operations & {"PUSH_EXC_INFO", "STORE_ATTR"})
        for depth, namespace in enumerate(namespaces):
            is_whole = takes_all or (depth < len(own) and (is_record or kind is SimpleNamespace))
            if minds_absence:
                self.conditions.add(site, "len({}) != {}", namespace, len(namespace))
            for name, found in list(namespace.items()):
                if name.startswith("__") and name.endswith("__"):  # Python calls it without naming it
                    is_unused = name in _NEVER_CALLED or (name in _CONSTRUCTORS and not is_class)
                    is_code = callable(found) or type(found) in (classmethod, property)
                    if name not in self._names and (is_unused or not is_code or (is_record and _is_generated(found))):
                        continue
                elif not (name in self._names or is_whole) or (type(found).__module__ == "enum" and depth >= len(own)):
                    continue
                for nearer in namespaces[:depth]:
                    if name not in nearer:
                        self.conditions.add(site, "{} in {}", name, nearer)
                if type(found) not in _FIELDS:
                    self._add(self._item(namespace, name, site), site)
                elif not is_class:
                    field = _stored(value, name)
                    self.conditions.add(site, "getattr({}, {}, {}) is not {}", value, name, MISS, field)
                    self._add(field, site)

    def _takes_any_attribute(self) -> bool:
        return "MATCH_CLASS" in self._operations or bool(self._names & {"getattr", "hasattr", "format", "format_map"})


def _is_array_class(value: object) -> bool:
    return value is np.ndarray or value is getattr(sys.modules.get("torch"), "Tensor", np.ndarray)


def _has_key(holder: Any, key: object) -> bool:
    return type(holder) in _DICTS and not isinstance(key, slice) and key in holder


def _is_constant_module(value: object) -> bool:
    return type(value) is ModuleType and value.__name__ in MODULES


def _is_plain(kind: type) -> bool:
    """Whether the class gives its instances no state but their attributes and items."""
    return kind in _PLAIN_BASES or kind.__module__ == "enum" or (is_stateless(kind) and issubclass(kind, BaseException))


def _is_generated(method: Any) -> bool:
    code = getattr(inspect.unwrap(getattr(method, "__func__", method)), "__code__", None)
    makers = ("<string>", dataclasses.__file__, enum.__file__, sys.modules["collections"].__file__)
    return code is None or (code.co_filename in makers and code.co_name not in ("__call__", "__post_init__"))


def _stored(holder: object, name: str) -> Any:
    """The attribute or the method, or `MISS` if it is absent or code would be run to make it."""
    found = inspect.getattr_static(holder, name, MISS)
    is_descriptor = hasattr(type(found), "__get__") and type(found) not in (FunctionType, classmethod, staticmethod)
    is_computed = is_descriptor and type(found) not in _FIELDS and type(found).__module__ != "egfuse.jit.jitted"
    if (
        found is MISS
        or type(type(holder).__getattribute__) is FunctionType
        or (is_computed and name != "cell_contents")
    ):
        return MISS
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):  # an empty slot or cell
        return MISS
