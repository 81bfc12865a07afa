"""What a run changed, found from the assumptions that held before it and do not hold after."""

import contextlib
import gc
import itertools
import types
from typing import Any, NamedTuple

from .. import _C
from .checks import MISSING, Cell, Check, Entries, Items, Probe, select


class Change(NamedTuple):
    variable: str
    # It looks like something done once, such as filling a cache, rather than like a counter or a log.
    initialises: bool
    # The assumption that it broke.
    check: Check
    # What each key or position that differs held before the run, and holds now.
    values: dict[Any, tuple[Any, Any]]

    @property
    def holder(self) -> int:
        """The `id` of what was changed."""
        return id(next(iter(self.check)))


def separate_changes(found: list[tuple[Check, str]]) -> tuple[list[Check], list[Change]]:
    """The assumptions that still hold, and what became of the others."""
    failing = set(_C.failing_checks([check for check, _ in found]))
    kept = [check for index, (check, _) in enumerate(found) if index not in failing]
    changes: list[Change] = []
    for check, via in (found[index] for index in sorted(failing)):
        if isinstance(check, Entries):
            kept += _separate_entries(check, via, changes)
        else:
            was_unset = isinstance(check, Cell) and all(is_unset(value) for value in check.expected)
            changes.append(Change(via, was_unset, check, differences(check)))
    return kept, changes


def is_unset(value: object) -> bool:
    return value is MISSING or value is None or isinstance(value, bool)


def is_or_holds(value: Any, *classes: type) -> bool:
    items = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else ()
    return any(isinstance(item, classes) for item in (value, *items))


def differences(check: Check) -> dict[Any, tuple[Any, Any]]:
    """What the check expects and what it would find now, by key or position, where the two differ."""
    pairs: dict[Any, tuple[Any, Any]] = {}
    if isinstance(check, Entries):
        now = select(check.mapping, check.keys, check.inverted)
        pairs = {key: (check.expected.get(key, MISSING), now.get(key, MISSING)) for key in (*check.expected, *now)}
    elif isinstance(check, Items | Cell):
        items = list.__iter__(check.items) if isinstance(check, Items) else gc.get_referents(check.cell)
        pairs = dict(enumerate(itertools.zip_longest(check.expected, items, fillvalue=MISSING)))
    elif isinstance(check, Probe) and check.write:
        pairs = {0: (check.expected, MISSING)}
        with contextlib.suppress(AttributeError):
            pairs = {0: (check.expected, check.read())}
    return {key: pair for key, pair in pairs.items() if not _C.same_value(*pair)}


def _separate_entries(check: Entries, via: str, changes: list[Change]) -> list[Check]:
    changed = differences(check)
    if check.inverted and not check.keys:
        initialises = all(is_unset(old) for old, _ in changed.values())
        names = [key for key in changed if via in ("_parameters", "_buffers", "_modules")] or [via]
        changes += [Change(name, initialises, check, changed) for name in names]
        return []
    effects = {key: pair for key, pair in changed.items() if not _is_lazy_import(check.mapping, *pair)}
    changes += [Change(key, is_unset(pair[0]), check, {key: pair}) for key, pair in effects.items()]
    keys = check.keys.union(effects) if check.inverted else check.keys.difference(effects)
    return [check._replace(expected=select(check.mapping, keys, check.inverted), keys=keys)]


def _is_lazy_import(variables: dict[str, Any], old: object, new: object) -> bool:
    is_package = "__path__" in variables
    return is_package and old is MISSING and isinstance(new, types.ModuleType | types.FunctionType | type)
