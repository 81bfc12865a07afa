"""The options that a wrapper is compiled and saved with."""

from collections.abc import Iterable, Mapping
from typing import Any

from .. import _C

OPTION_NAMES = (
    "frozen_weights",
    "strict",
    "threads",
    "max_plans",
    "winograd",
    "compile_on_call",
    "precision",
    "full_precision",
)
_LEAST = {"threads": 0, "max_plans": 1}
_PRECISIONS = (None, "bfloat16", "int8", "int4")


def set_options(options: _C.Options, given: Mapping[str, Any], caller: str) -> _C.Options:
    for name, value in given.items():
        if name not in OPTION_NAMES:
            raise TypeError(f"kiln.{caller} has no option {name!r}: a file's options are {', '.join(OPTION_NAMES)}")
        setattr(options, name, _checked(name, value, f"kiln.{caller}: {name} must be"))
    return options


def _checked(name: str, value: Any, must_be: str) -> Any:
    if name in _LEAST:
        if not (isinstance(value, int) and _LEAST[name] <= value < 2**31):
            raise ValueError(f"{must_be} an integer of at least {_LEAST[name]}, not {value!r}")
        return value
    if name == "precision":
        if value not in _PRECISIONS:
            raise ValueError(f"{must_be} one of {', '.join(map(repr, _PRECISIONS))}, not {value!r}")
        return value
    if name == "full_precision":
        layers = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        if not all(isinstance(layer, str) for layer in layers):
            raise ValueError(f"{must_be} the names of modules or weights, not {value!r}")
        return layers
    return bool(value)
