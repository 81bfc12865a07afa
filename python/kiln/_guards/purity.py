"""Which compiled functions a recorded run may call.

Python code is watched as it runs. Compiled code cannot be, so it must be known to depend on nothing but its arguments
and to change nothing else: anything unknown refuses the trace.
"""

import functools
import inspect
import re
import types
from typing import Any

_PURE_PACKAGES = frozenset(
    "abc bisect builtins cmath collections contextvars decimal functools hashlib heapq itertools json math numpy "
    "operator optree re sre string struct torch types typing unicodedata warnings weakref".split()
)
_PURE_ELSEWHERE = re.compile(
    r"sys\.(_getframe|_getframemodulename|exc_info|exception|intern|getrecursionlimit)$|posix\.fspath$"
    r"|_thread\.(lock|RLock|_local|allocate_lock)\b"
)
_RANDOM = re.compile(r"_random\.|numpy\.random\.|posix\.urandom")
_CLOCK = re.compile(
    r"time\.(time|perf_counter|monotonic|process_time|thread_time|clock_gettime)|datetime\.datetime\.(utc)?now"
)
_IMPURE = re.compile(
    r"builtins\.(print|input|breakpoint|globals)$"
    r"|numpy\.(fromfile|ndarray\.tofile)"
    r"|torch\.(_C\.)?(_distributed|distributed|Generator|ScriptMethod|ScriptModule|_EngineBase|Future|wait$)"
    r"|torch\._C\.(TensorBase\.const_data_ptr|_is_alias_of)"
    r"|torch\.(_C\.)?(ScriptObject|ParameterDict|BufferDict|ModuleDict)\.setattr|torch\._C\._(get|set|unset)env"
    # Settings outlive the call, except those that only the context managers for gradients and precision change.
    r"|torch(\._C)?\._?set_(?!grad_enabled|fwd_grad|autocast|sdp_|multithreading)"
)
_SETTING = re.compile(r"torch(\._C)?\._?(is|get)_")
# The engine runs no plan unless these are as they were in the recorded run.
_ENGINE_SETTING = re.compile(r"tracing|autocast|default_dtype|torch_function|dispatch")

_NATIVE_METHODS = ("builtin_function_or_method", "wrapper_descriptor", "instancemethod")
_HEAP_TYPE = 1 << 9


def _class_name(cls: type) -> str:
    # Extension classes that name no module of their own claim to be built in.
    foreign = cls.__module__ == "builtins" and cls.__flags__ & _HEAP_TYPE
    return cls.__qualname__ if foreign else f"{cls.__module__}.{cls.__qualname__}"


def is_known_class(cls: type) -> bool:
    """Whether it belongs to PyTorch, NumPy or a part of the standard library whose state is guarded in other ways."""
    package = _class_name(cls).partition(".")[0].lstrip("_")
    return cls is not BaseException and package in (_PURE_PACKAGES | {"thread", "random"}) - {"decimal", "hashlib"}


def is_native_method(member: object) -> bool:
    return type(member).__name__ in _NATIVE_METHODS


def _defining_class(cls: type, name: str) -> type:
    return next((base for base in cls.__mro__ if name in vars(base)), cls)


def _method_name(owner: object, name: str) -> str:
    cls = owner if isinstance(owner, type) and hasattr(owner, name) else type(owner)
    # `super().get` is bound to an object whose own class has a `get` in Python.
    bases = (*cls.__mro__, *inspect.getmro(type(cls))) if cls is owner else cls.__mro__
    definers = (base for base in bases if name in vars(base))
    native = (base for base in definers if not inspect.isfunction(inspect.unwrap(vars(base)[name])))
    return f"{_class_name(next(native, cls))}.{name}"


def _is_built_natively(cls: type) -> bool:
    constructors = (vars(cls)[name] for name in ("__new__", "__init__") if name in vars(cls))
    return any(map(is_native_method, constructors))


def bound_again(function: Any, first_argument: object) -> Any:
    """Python 3.14 reports a bound pybind11 method as a function, which knows no class, and its first argument."""
    if type(function) is not types.BuiltinFunctionType or function.__self__ is None:
        return function
    method = vars(_defining_class(type(first_argument), function.__name__)).get(function.__name__)
    is_method = type(method).__name__ == "instancemethod" and getattr(method, "__func__", None) is function
    return types.MethodType(function, first_argument) if is_method else function


def native_name(function: Any) -> str | None:
    """The dotted name of the compiled code that calling `function` runs, or None where it is Python code."""
    kind = type(function)
    if kind is types.FunctionType:
        return None
    if kind is types.MethodType:
        if isinstance(function.__func__, types.BuiltinFunctionType):
            return _method_name(function.__self__, function.__name__)
        return native_name(function.__func__)
    if kind is functools.partial:
        return native_name(function.func)
    if isinstance(function, types.BuiltinFunctionType):
        owner = function.__self__
        if function.__module__:
            return f"{function.__module__}.{function.__name__}"
        if owner is None or isinstance(owner, types.ModuleType):
            return f"{getattr(owner, '__name__', 'builtins')}.{function.__name__}"
        return _method_name(owner, function.__name__)
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType, types.MethodWrapperType):
        return f"{_class_name(function.__objclass__)}.{function.__name__}"
    if issubclass(kind, type):
        return _class_name(next(cls for cls in function.__mro__ if _is_built_natively(cls)))
    cls = _defining_class(kind, "__call__")
    if not is_native_method(vars(cls).get("__call__")):
        return None
    if "cython" in kind.__name__:
        return f"{function.__module__}.{function.__qualname__}"
    return _class_name(cls)


@functools.lru_cache(maxsize=4096)
def refusal_of(name: str) -> str | None:
    """Why a plan cannot stand for a run that calls the compiled function `name`, or None where it can."""
    if _RANDOM.match(name):
        return f"it draws from {'NumPy' if name.startswith('numpy') else 'Python'}'s random generator"
    package = name.partition(".")[0].lstrip("_")
    if (package in _PURE_PACKAGES and not _IMPURE.match(name)) or _PURE_ELSEWHERE.match(name):
        return None
    return f"it calls {name.removeprefix('builtins.')}(), which a plan would not repeat"


def reads_clock(name: str) -> bool:
    return bool(_CLOCK.match(name))


@functools.lru_cache(maxsize=4096)
def reads_setting(name: str) -> bool:
    """Whether `name`, called without arguments, tells one of PyTorch's settings that needs a guard."""
    return bool(_SETTING.match(name)) and not _ENGINE_SETTING.search(name)
