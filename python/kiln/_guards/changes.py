"""What a run changed, found from the assumptions that held before it and do not hold after."""

import types
from dataclasses import dataclass
from typing import Any

from .. import _C
from .checks import MISSING, Cell, Check, Entries


@dataclass(frozen=True)
class Change:
    variable: str
    # It looks like something done once, such as filling a cache, rather than like a counter or a log.
    initialises: bool


def separate_changes(found: list[tuple[Check, str]]) -> tuple[list[Check], list[Change]]:
    """The assumptions that still hold, and what became of the others."""
    failing = set(_C.failing_checks([check for check, _ in found]))
    kept = [check for index, (check, _) in enumerate(found) if index not in failing]
    changes: list[Change] = []
    for check, via in (found[index] for index in sorted(failing)):
        if isinstance(check, Entries):
            kept += _separate_entries(check, via, changes)
        else:
            was_unset = isinstance(check, Cell) and all(_is_unset(value) for value in check.expected)
            changes.append(Change(via, was_unset))
    return kept, changes


def _is_unset(value: object) -> bool:
    return value is MISSING or value is None or isinstance(value, bool)


def _separate_entries(check: Entries, via: str, changes: list[Change]) -> list[Check]:
    now = {key: value for key, value in dict.items(check.mapping) if (key in check.keys) != check.inverted}
    pairs = {key: (check.expected.get(key, MISSING), now.get(key, MISSING)) for key in (*check.expected, *now)}
    changed = {key: pair for key, pair in pairs.items() if not _C.same_value(*pair)}
    if check.inverted and not check.keys:
        initialises = all(_is_unset(old) for old, _ in changed.values())
        names = [key for key in changed if via in ("_parameters", "_buffers", "_modules")] or [via]
        changes += [Change(name, initialises) for name in names]
        return []
    effects = {key: old for key, (old, new) in changed.items() if not _is_lazy_import(check.mapping, old, new)}
    changes += [Change(key, _is_unset(old)) for key, old in effects.items()]
    keys = check.keys.union(effects) if check.inverted else check.keys.difference(effects)
    return [Entries(check.mapping, {key: now[key] for key in now if key not in effects}, keys, check.inverted)]


def _is_lazy_import(variables: dict[str, Any], old: object, new: object) -> bool:
    is_package = "__path__" in variables
    return is_package and old is MISSING and isinstance(new, types.ModuleType | types.FunctionType | type)
