"""Saves, loads and copies wrappers."""

from .._wrapper.base import Wrapper
from .copying import deep_copy, shallow_copy
from .saving import reduce_wrapper

# These build wrappers of every kind, so the base class of those cannot import them.
Wrapper.__reduce__ = Wrapper.__reduce_ex__ = reduce_wrapper  # type: ignore[method-assign, assignment]
Wrapper.__copy__, Wrapper.__deepcopy__ = shallow_copy, deep_copy  # type: ignore[attr-defined]
