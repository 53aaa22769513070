"""Running a model's own Python so that it can change nothing, and all that it reads is known.

Its functions run with stand-ins for `self`, their globals and their closures. Whatever is not known to be harmless
raises `Untraceable`.
"""

import abc
import builtins
import dis
import enum
import functools
import inspect
import itertools
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

from rawconv.torch.folding.reads import MISSING, Reads

_CONSTANTS = (type(None), int, float, complex, str, range, slice, type(...), enum.Enum, np.number, np.bool_)
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.memory_format, torch.Size)
_PURE = (
    *(abs, all, any, bool, dict, divmod, enumerate, float, int, iter, len, list, map, max, min, next, range, reversed),
    *(round, set, slice, sorted, str, sum, tuple, zip, functools.reduce, itertools.chain, itertools.islice),
    *(torch.jit.is_scripting, torch.jit.is_tracing, torch.compiler.is_compiling),
)
# A graph has no place for a `try` or a `with`, nor for a store to anything but a tensor.
_UNRECORDED = frozenset(
    {"PUSH_EXC_INFO", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME", "MATCH_CLASS"}
    | {"MATCH_SEQUENCE", "MATCH_MAPPING"}
)


class Untraceable(Exception):
    pass


@functools.lru_cache(1024)
def is_plain_code(code: CodeType) -> bool:
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        compares_objects = step.opname == "IS_OP" and (before.opname, before.argval) != ("LOAD_CONST", None)
        stores_outside = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        if step.opname in _UNRECORDED or compares_objects or stores_outside:
            return False
    return all(is_plain_code(inner) for inner in code.co_consts if isinstance(inner, CodeType))


def home_of(function: Any) -> str:
    """The module that defines it, whatever it claims to wrap."""
    name = function.__globals__.get("__name__") if isinstance(function, FunctionType) else None
    return str(name or getattr(function, "__module__", None))


def is_our_method(value: Any, module: Any) -> bool:
    """Whether `switch` put it on this very module."""
    is_ours = isinstance(value, functools.partial) and home_of(value.func).startswith("rawconv.")
    return is_ours and value.args[0] is module


class StandIn:
    """For a module, a function or any other object. With `after`, it is what `super()` gives in that class."""

    def __init__(self, run: "Run", real: Any, after: type | None = None) -> None:
        object.__setattr__(self, "parts", (run, real, after))

    def __getattribute__(self, name: str) -> Any:
        run, real, after = _parts(self)
        return run.attribute(real, name, after)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        run, real, _ = _parts(self)
        return run.call(real, args, named)

    def __eq__(self, other: object) -> bool:
        raise Untraceable("it compares objects")

    def __hash__(self) -> int:
        raise Untraceable("it looks an object up")

    def __bool__(self) -> bool:
        kind = type(real_of(self))
        return bool(self.__bool__() if hasattr(kind, "__bool__") else not hasattr(kind, "__len__") or self.__len__())


def _pass_on(name: str) -> None:
    setattr(StandIn, name, lambda self, *args: getattr(self, name)(*args))


for _name in ("__len__", "__iter__", "__getitem__", "__contains__", "__str__"):
    _pass_on(_name)


def _parts(stand_in: StandIn) -> tuple["Run", Any, type | None]:
    return object.__getattribute__(stand_in, "parts")  # type: ignore[no-any-return]


def real_of(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(real_of, value))
    return _parts(value)[1] if type(value) is StandIn else value


class _Globals(dict[str, Any]):
    def __init__(self, run: "Run", real: dict[str, Any]) -> None:
        super().__init__()
        self.run, self.real = run, real

    def __missing__(self, name: str) -> Any:
        value = self.run.reads.item(self.real, name)
        return self.run.wrap(getattr(builtins, name) if value is MISSING else value)


class Run(abc.ABC):
    """One run of such code. A subclass says what becomes of tensors, and of calls of PyTorch's."""

    def __init__(self, reads: Reads) -> None:
        self.reads = reads

    @abc.abstractmethod
    def tensor(self, tensor: Any) -> Any: ...

    @abc.abstractmethod
    def call_module(self, module: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any: ...

    @abc.abstractmethod
    def call_torch(self, function: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any: ...

    def wrap(self, value: Any) -> Any:
        if isinstance(value, _CONSTANTS + _TORCH_CONSTANTS):
            return value
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        if type(value) is tuple:
            return tuple(map(self.wrap, value))
        if type(value) is list:
            return immutable_list(map(self.wrap, self.reads.contents(value)))
        if isinstance(value, dict) and type(value).__name__ in ("dict", "OrderedDict"):
            return immutable_dict({key: self.wrap(item) for key, item in self.reads.contents(value).items()})
        return StandIn(self, value)

    def attribute(self, real: Any, name: str, after: type | None = None) -> Any:
        reads = self.reads
        if isinstance(real, ModuleType | type | FunctionType | BuiltinFunctionType):
            return self._found(reads.attribute(real, name), name)
        kind = reads.attribute(real, "__class__")
        if name == "__class__":
            return self.wrap(kind)
        if kind.__getattribute__ is not object.__getattribute__ or not hasattr(real, "__dict__"):
            if isinstance(real, nn.Module) or callable(getattr(real, name, None)):
                raise Untraceable(f"it calls {kind.__name__}.{name}")
            return self._found(reads.attribute(real, name), name)
        bases = kind.__mro__[kind.__mro__.index(after) + 1 :] if after else kind.__mro__
        base = next((base for base in bases if name in vars(base)), None)
        shared = MISSING if base is None else vars(base)[name]
        reads.attribute(base if after and base else kind, name)
        if isinstance(shared, property):
            return self.function(shared.fget, StandIn(self, real))
        if not after and name != "forward" and (own := reads.item(vars(real), name)) is not MISSING:
            return self.wrap(own)
        if isinstance(shared, FunctionType):
            if name == "forward" and not after and self.has_other_forward(real):
                raise Untraceable(f"the forward of a {kind.__name__} was replaced")
            return functools.partial(self.function, shared, StandIn(self, real))
        if shared is not MISSING:
            if hasattr(shared, "__get__") and not isinstance(shared, staticmethod):
                raise Untraceable(f"it reads {kind.__name__}.{name}")
            return self.wrap(getattr(base, name))
        return self._registered(real, name)

    def has_other_forward(self, module: Any) -> bool:
        """Than its class's, or one of ours that means the same."""
        own = self.reads.item(vars(module), "forward")
        return own is not MISSING and not is_our_method(own, module)

    def _registered(self, real: Any, name: str) -> Any:
        look_up = getattr(type(real), "__getattr__", None)
        if look_up not in (None, nn.Module.__getattr__):
            raise Untraceable(f"a {type(real).__name__} makes up its attributes")
        tables = ("_parameters", "_buffers", "_modules") if look_up else ()
        return self._found(self.reads.member(real, name, tables), name)

    def _found(self, value: Any, name: str) -> Any:
        if value is MISSING:
            raise AttributeError(name)
        return self.wrap(value)

    def call(self, real: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        home = home_of(real)
        if isinstance(real, nn.Module):
            return self.call_module(real, args, named)
        if any(real is each for each in (isinstance, hasattr, getattr)):
            if issubclass(type(args[0]), fx.Proxy):
                raise Untraceable("it asks what a value is")
            return isinstance(*real_of(args)) if real is isinstance else real(*args)
        if any(real is each for each in _PURE) or (home in ("math", "_operator") and not isinstance(real, type)):
            return real(*args, **named)
        if isinstance(real, FunctionType | BuiltinFunctionType) and home.partition(".")[0] == "torch":
            return self.call_torch(real, args, named)
        if isinstance(real, FunctionType):
            return self.function(real, *args, **named)
        if isinstance(real, MethodType):
            return self.function(real.__func__, self.wrap(real.__self__), *args, **named)
        raise Untraceable(f"it calls {getattr(real, '__name__', type(real).__name__)}")

    def function(self, function: Any, /, *args: Any, **named: Any) -> Any:
        if not inspect.isfunction(function) or not is_plain_code(code := function.__code__):
            name = getattr(function, "__qualname__", type(function).__name__)
            raise Untraceable(f"{name} has a `with`, a `try` or an `is`, or it stores something")
        names, cells = _Globals(self, function.__globals__), function.__closure__ or ()
        free = dict(zip(code.co_freevars, (self.reads.attribute(cell, "cell_contents") for cell in cells), strict=True))

        def parent(kind: Any = None, instance: Any = None) -> StandIn:
            return StandIn(self, real_of(args[0] if kind is None else instance), real_of(kind) or free["__class__"])

        names["super"] = parent
        closure = tuple(CellType(self.wrap(value)) for value in free.values())
        twin = FunctionType(code, names, None, self.wrap(function.__defaults__), closure)
        twin.__kwdefaults__ = self.wrap(function.__kwdefaults__)
        return twin(*args, **named)
