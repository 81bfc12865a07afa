"""Gives a file's state to an original that the caller has built: all of it, or after an error none."""

import collections
import contextlib
import copy
import functools
import pickle
from collections.abc import Callable
from typing import Any

import torch

from .. import _C
from .._C import Row, RowKind
from .._errors import Error
from .._wrapper.host import owner_module
from .._wrapper.table import rows_of
from . import attributes
from .appendix import Appendix, is_the_table

_TRUST = "If you trust the file, load it with weights_only=False"


def restore_into(original: Any, state: _C.State, *, trusted: bool) -> None:
    restorer = _Restorer(original, state, trusted)
    with torch.no_grad():
        with contextlib.ExitStack() as on_error:
            restorer.load_state_dict(on_error)
            restorer.plan_rows()
            restorer.plan_attributes()
            if restorer.problems:
                problems = "; ".join(restorer.problems)
                raise Error(f"kiln.load: the given original does not fit the saved {state.name}: {problems}")
            on_error.pop_all()
        for write in restorer.writes:
            write()


class _Restorer:
    def __init__(self, original: Any, state: _C.State, trusted: bool) -> None:
        self._original = original
        self._module = owner_module(original)
        self._rows = {row.name: row for row in state.rows if row.kind != RowKind.CONSTANT}
        _, appendix, tensors = state.original
        self._appendix = Appendix(
            appendix, {name: row.tensor for name, row in self._rows.items()}, tensors, trusted=trusted
        )
        in_table = {id(row.tensor) for row in self._rows.values()}
        # An earlier kiln kept the places of these only in the original's pickle.
        self._unnamed = [] if appendix else [tensor for tensor in tensors if id(tensor) not in in_table]
        # For each of the file's rows, by its `id`, the original's.
        self._own_rows: dict[int, torch.Tensor] = {}
        self.problems = [f"the file lacks {name}" for name in self._appendix.left_out]
        self.writes: list[Callable[[], object]] = []

    def load_state_dict(self, on_error: contextlib.ExitStack) -> None:
        """Runs the module's own loading code, where it has any. The rows that follow undo what that rounds."""
        module = self._module
        if module is None or self.problems:
            return
        own = module.state_dict()
        if not self._appendix.differs_from_table and not is_the_table(own, rows_of(module)):
            lacking = (key for key, value in own.items() if key.endswith("_extra_state") or not torch.is_tensor(value))
            self.problems += [f"the file lacks {key}" for key in lacking]
            return
        if not self._appendix.differs_from_table and not any(map(_has_loading_code, module.modules())):
            return
        try:
            saved = self._saved_state_dict(own)
            on_error.callback(_undoer(module, own))
            module.load_state_dict(saved)
        except Exception as error:  # The module's own code can raise anything.
            self.problems.append(f"its state_dict cannot be loaded: {_explained(error)}")

    def _saved_state_dict(self, own: dict[str, Any]) -> Any:
        if self._appendix.state_dict is not None:
            return self._appendix.join(self._appendix.state_dict)
        saved = collections.OrderedDict(
            (name, row.tensor.detach()) for name, row in self._rows.items() if row.kind != RowKind.NON_PERSISTENT_BUFFER
        )
        vars(saved).update(getattr(own, "__dict__", {}))
        return saved

    def plan_rows(self) -> None:
        own = {row.name: row for row in rows_of(self._module)}
        loaded: dict[int, Row] = {}
        for name, saved in self._rows.items():
            tensor = own[name].tensor if name in own else None
            if tensor is not None and (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta):
                self.problems.append(f"its {name} has no memory to load into")
            elif tensor is not None and tensor.shape == saved.tensor.shape:
                first = loaded.setdefault(id(tensor), saved)
                if first.tensor is not saved.tensor and not _same_tensor(first.tensor, saved.tensor):
                    self.problems.append(f"its {first.name} and {name} are one tensor, and the file's differ")
                self._own_rows[id(saved.tensor)] = tensor
                self.writes.append(functools.partial(tensor.copy_, saved.tensor))
            elif saved.kind == RowKind.NON_PERSISTENT_BUFFER and (assign := self._buffer_setter(name)):
                # It is a cache that has been built or has grown.
                self.writes.append(functools.partial(assign, saved.tensor))
            elif tensor is None:
                self.problems.append(f"it lacks {name}")
            else:
                self.problems.append(f"its {name} is {list(tensor.shape)} and the file's is {list(saved.tensor.shape)}")
        for name, row in own.items():
            if name not in self._rows and row.kind != RowKind.NON_PERSISTENT_BUFFER:
                self.problems.append(f"the file lacks {name}")

    def _buffer_setter(self, name: str) -> Callable[[torch.Tensor], None] | None:
        path, _, leaf = name.rpartition(".")
        owner = dict(self._module.named_modules(remove_duplicate=False)).get(path) if self._module is not None else None
        if owner is None or (leaf not in owner._non_persistent_buffers_set and hasattr(owner, leaf)):
            return None
        return functools.partial(owner.register_buffer, leaf, persistent=False)

    def plan_attributes(self) -> None:
        for path, pieces in self._appendix.attributes.items():
            name = attributes.name_of(path)
            try:
                saved = self._appendix.join(pieces)
            except Exception as error:  # An unpickler raises whatever the damage leads to.
                self.problems.append(f"the file's {name} cannot be loaded: {_explained(error)}")
                continue
            holder = attributes.root_of(self._original)
            for step in path[:-1]:
                holder = attributes.members_of(holder).get(step)
            own = attributes.members_of(holder).get(path[-1])
            if not attributes.holds_tensors(saved) and not (attributes.is_data(own) and attributes.holds_tensors(own)):
                continue
            assign = attributes.setter_of(holder, path[-1])
            if (merged := self._merged(own, saved, in_place=assign is None)) is own:
                continue
            if assign:
                self.writes.append(functools.partial(assign, merged))
            elif own is not None or attributes.CODE.isdisjoint(path):
                self.problems.append(f"it has no place for {name}. {_TRUST}, and without an original")
        if self._unnamed:
            self._check_unnamed()

    def _merged(self, own: Any, saved: Any, *, in_place: bool) -> Any:
        """`saved`, made of those parts of `own` that equal it, so that views and ties stay as they were built."""
        if isinstance(saved, torch.Tensor):
            if id(saved) in self._own_rows:
                return self._own_rows[id(saved)]
            if _same_tensor(own, saved) or self._is_same_view(own, saved):
                return own
            # Another tensor in its place would lack its attributes.
            stays = isinstance(own, torch.Tensor) and (in_place or isinstance(own, torch.nn.Parameter) or vars(own))
            if stays and own.shape == saved.shape:
                self.writes.append(functools.partial(own.copy_, saved))
                return own
            return saved
        if attributes.is_array(saved):
            is_same = attributes.is_array(own) and _same_tensor(torch.tensor(own.copy()), torch.from_numpy(saved))
            return own if is_same else saved
        if type(saved) not in (list, tuple, dict, collections.OrderedDict):
            return own if type(own) is type(saved) and own == saved else saved
        before = attributes.members_of(own) if type(own) is type(saved) else {}
        after = {
            key: self._merged(before.get(key), item, in_place=in_place)
            for key, item in attributes.members_of(saved).items()
        }
        if type(own) is type(saved) and list(before) == list(after) and all(before[key] is after[key] for key in after):
            return own
        return type(saved)(after if isinstance(saved, dict) else after.values())

    def _is_same_view(self, own: Any, saved: torch.Tensor) -> bool:
        """Whether each is the same part of a parameter or buffer, so that loading that loads this."""
        return any(
            (place := _place_in(row.tensor, saved)) is not None
            and place == _place_in(self._own_rows[id(row.tensor)], own)
            for row in self._rows.values()
            if id(row.tensor) in self._own_rows
        )

    def _check_unnamed(self) -> None:
        in_table = {id(row.tensor) for row in rows_of(self._module)}
        for path, own in attributes.find_attributes(self._original, lambda _: False):
            if isinstance(own, torch.Tensor) and own.is_leaf and id(own) not in in_table:
                alike = [tensor for tensor in self._unnamed if (tensor.shape, tensor.dtype) == (own.shape, own.dtype)]
                if alike and not any(_same_tensor(own, tensor) for tensor in alike):
                    self.problems.append(
                        f"its {attributes.name_of(path)} differs from the saved one, which this older file does not "
                        f"name. {_TRUST}, and without an original"
                    )


def _has_loading_code(module: torch.nn.Module) -> bool:
    has_hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(has_hooks) or not type(module)._load_from_state_dict.__module__.startswith("torch.nn.modules.")


def _explained(error: Exception) -> str:
    advice = f" {_TRUST}" if isinstance(error, pickle.UnpicklingError) else ""
    return f"{type(error).__name__}: {error}{advice}"


def _place_in(whole: torch.Tensor, part: Any) -> object:
    if not isinstance(part, torch.Tensor) or {part.layout, whole.layout} != {torch.strided} or part.is_nested:
        return None
    if part.untyped_storage()._cdata != whole.untyped_storage()._cdata:
        return None
    return part.storage_offset() - whole.storage_offset(), part.shape, part.stride(), whole.stride()


def _same_tensor(own: Any, saved: torch.Tensor) -> bool:
    if not isinstance(own, torch.Tensor) or own.layout != torch.strided or own.is_meta or own.is_nested:
        return False
    if (own.dtype, own.layout, own.device) != (saved.dtype, saved.layout, saved.device) or own.shape != saved.shape:
        return False
    return torch.equal(own, saved) if own.is_quantized else bool(((own == saved) | own.isnan() & saved.isnan()).all())


def _undoer(module: torch.nn.Module, state_dict: dict[str, Any]) -> Callable[[], None]:
    """What takes back a `load_state_dict`, which stops at an error only after it has loaded all that it can."""
    tensors = [(row.tensor, type(row.tensor), row.tensor.data) for row in rows_of(module)]
    holders: list[Any] = [vars(part) for part in module.modules()]
    holders += [value for holder in holders for value in holder.values() if isinstance(value, dict | list | set)]
    contents = [list(holder.items() if isinstance(holder, dict) else holder) for holder in holders]
    state_dict, values = copy.deepcopy((state_dict, [data for _, _, data in tensors]))

    def undo() -> None:
        # Only the module can put back what it keeps outside Python, such as packed weights.
        with contextlib.suppress(Exception):
            module.load_state_dict(state_dict, strict=False)
        for holder, items in zip(holders, contents, strict=True):
            holder.clear()
            (holder.extend if isinstance(holder, list) else holder.update)(items)
        for (tensor, cls, data), before in zip(tensors, values, strict=True):
            tensor.data, tensor.__class__ = data.copy_(before), cls

    return undo
