"""The options that a wrapper is compiled and saved with."""

from collections.abc import Mapping
from typing import Any

from .. import _C

OPTION_NAMES = ("frozen_weights", "strict", "threads", "max_plans", "winograd", "compile_on_call")
_LEAST = {"threads": 0, "max_plans": 1}


def set_options(options: _C.Options, given: Mapping[str, Any], caller: str) -> _C.Options:
    for name, value in given.items():
        if name not in OPTION_NAMES:
            raise TypeError(f"kiln.{caller} has no option {name!r}: a file's options are {', '.join(OPTION_NAMES)}")
        if name in _LEAST and not (isinstance(value, int) and _LEAST[name] <= value < 2**31):
            raise ValueError(f"kiln.{caller}: {name} must be an integer of at least {_LEAST[name]}, not {value!r}")
        setattr(options, name, value if name in _LEAST else bool(value))
    return options
