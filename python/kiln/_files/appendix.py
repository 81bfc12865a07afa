"""What a file holds of an original beyond its parameters and buffers, in a form that loads without running code.

Each value is a list of pieces: runs of pickle opcodes, and between them references to the file's tensors. So kiln's
writer can put a state dict where `torch.load` finds it, in either language. docs/file-format.md gives the layout.
"""

import io
import pickle
import pickletools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import _weights_only_unpickler

from .._C import Row, RowKind
from .._errors import FormatError
from .._wrapper.host import owner_module
from .._wrapper.table import rows_of
from .attributes import Path, find_attributes, is_array, is_data, name_of

# Opcodes; a row's name; a tensor's position; that of an array's values; or that of a storage, its class and its length.
type Piece = bytes | str | int | tuple[int] | tuple[int, str, int]


class _Splitter:
    """Turns values into pieces, and appends the tensors that they need to `tensors`."""

    def __init__(self, rows: Sequence[Row], tensors: list[torch.Tensor]) -> None:
        self._tensors = tensors
        self._known: dict[object, Piece] = {_identity(tensor): position for position, tensor in enumerate(tensors)}
        self._known |= {_identity(row.tensor): row.name for row in reversed(rows)}

    def split(self, value: object, *, with_arrays: bool) -> list[Piece]:
        references: list[Piece] = []

        def persistent_id(item: object) -> int | None:
            if (reference := self._reference(item, with_arrays)) is None:
                return None
            references.append(reference)
            return len(references) - 1

        data = _dumps(value, 2, persistent_id)
        pieces: list[Piece] = []
        start = len(pickle.PROTO) + 1
        previous: tuple[Any, Any] = (None, 0)
        for opcode, argument, offset in pickletools.genops(data):
            if opcode.name == "BINPERSID" and offset is not None:
                pieces += [data[start : previous[1]], references[previous[0]]]
                start = offset + 1
            previous = (argument, offset)
        return [*pieces, data[start : -len(pickle.STOP)]]

    def _reference(self, item: Any, with_arrays: bool) -> Piece | None:
        if isinstance(item, torch.Tensor):
            if _identity(item) not in self._known and _is_plain(item):
                self._known[_identity(item)] = self._append(item.detach())
            return self._known.get(_identity(item))
        if with_arrays and is_array(item):
            return (self._append(torch.from_numpy(item.copy())),)
        # What is left are the storages inside other kinds of tensor, such as quantised ones.
        if isinstance(item, torch.TypedStorage):
            return self._append(_bytes_of(item._untyped_storage)), item._pickle_storage_type(), item._size()
        if isinstance(item, torch.UntypedStorage):
            return self._append(_bytes_of(item)), "ByteStorage", item.nbytes()
        return None

    def _append(self, tensor: torch.Tensor) -> int:
        self._tensors.append(tensor)
        return len(self._tensors) - 1


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def _identity(tensor: torch.Tensor) -> object:
    """The same for a tensor and the detached one that a state dict holds."""
    if not _is_plain(tensor):
        return id(tensor)
    layout = (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return tensor.untyped_storage()._cdata, layout


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    """A copy, since `torch.load` gives a storage the one class that it first meets it with."""
    return torch.empty(0, dtype=torch.uint8).set_(storage.clone().cpu())


def _dumps(value: object, protocol: int, persistent_id: Callable[[object], int | None]) -> bytes:
    """Without a memo, so that the bytes can stand inside another pickle and are the same in every process."""
    file = io.BytesIO()
    pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(persistent_id)})(file, protocol)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()


def is_the_table(state_dict: Mapping[str, Any], rows: Sequence[Row]) -> bool:
    """Whether a state dict holds the parameters and persistent buffers under their own names, and nothing else."""
    persistent = {row.name: row.tensor for row in rows if row.kind != RowKind.NON_PERSISTENT_BUFFER}
    return state_dict.keys() == persistent.keys() and all(
        isinstance(value, torch.Tensor)
        and (_identity(value) == _identity(persistent[name]) or not (_is_plain(value) or _is_plain(persistent[name])))
        for name, value in state_dict.items()
    )


def write_appendix(
    original: Any, tensors: list[torch.Tensor], is_part: Callable[[object], bool]
) -> tuple[bytes, list[str]]:
    """The appendix, which may be empty, and what the user should be warned of. It appends to `tensors`."""
    module = owner_module(original)
    rows = rows_of(module)
    splitter = _Splitter(rows, tensors)
    parts: dict[str, Any] = {}
    notes = []
    try:
        state_dict = module.state_dict() if module is not None else {}
        differs = not is_the_table(state_dict, rows)
        # A module's `_load_from_state_dict` may depend on the version that wrote it.
        if differs or any(entry != {"version": 1} for entry in getattr(state_dict, "_metadata", {}).values()):
            if not differs:
                state_dict |= {row.name: row.tensor for row in rows if row.name in state_dict}
            parts |= {"state_dict": splitter.split(state_dict, with_arrays=False), "differs_from_table": differs}
    except MemoryError:
        raise
    except Exception as error:  # Hooks and reductions can raise anything, and the rest is still worth saving.
        parts["left_out"] = [f"its state_dict() ({type(error).__name__}: {error})"]
        notes.append(f"kiln: the file holds the model's parameters and buffers, but not {parts['left_out'][0]}.")
    for path, value in find_attributes(original, is_part):
        try:
            if not is_data(path) or not all(type(step) in (str, int) for step in path):
                raise pickle.PicklingError("a key on the way to it is neither a string nor an integer")
            parts.setdefault("attributes", []).append((path, splitter.split(value, with_arrays=True)))
        except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
            parts.setdefault("left_out", []).append(f"{name_of(path)} ({error})")
    return (_dumps(parts, 4, lambda _: None) if parts else b""), notes


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it names {module}.{name}")


class Appendix:
    """Unless it is `trusted`, it builds only what `torch.load` builds by default."""

    def __init__(
        self, data: bytes, rows: Mapping[str, torch.Tensor], tensors: Sequence[torch.Tensor], *, trusted: bool
    ) -> None:
        self._rows, self._tensors, self._trusted = rows, tensors, trusted
        try:
            parts = _DataUnpickler(io.BytesIO(data)).load() if data else {}
            self.state_dict: list[Piece] | None = parts.get("state_dict")
            self.differs_from_table = bool(parts.get("differs_from_table"))
            self.left_out = [str(name) for name in parts.get("left_out", ())]
            self.attributes: dict[Path, list[Piece]] = {
                (first, *rest): pieces for (first, *rest), pieces in parts.get("attributes", ())
            }
        except Exception as error:
            raise FormatError(f"kiln: the saved wrapper is damaged: its appendix cannot be read: {error}") from error

    def join(self, pieces: list[Piece]) -> Any:
        body = b"".join(
            piece if isinstance(piece, bytes) else pickle.BININT + struct.pack("<i", position) + pickle.BINPERSID
            for position, piece in enumerate(pieces)
        )
        base: Any = pickle.Unpickler if self._trusted else _weights_only_unpickler.Unpickler
        load = staticmethod(lambda position: self._resolve(pieces[position]))
        unpickler = type("Unpickler", (base,), {"persistent_load": load})
        try:
            return unpickler(io.BytesIO(pickle.PROTO + b"\x02" + body + pickle.STOP)).load()
        finally:
            torch._utils._validate_loaded_sparse_tensors()

    def _resolve(self, reference: Any) -> Any:
        if isinstance(reference, str):
            return self._rows[reference]
        if isinstance(reference, int):
            return self._tensors[reference].detach()
        tensor = self._tensors[reference[0]]
        if len(reference) == 1:
            return tensor.numpy().copy()
        dtype = torch.serialization.StorageType(reference[1]).dtype
        return torch.TypedStorage(wrap_storage=tensor.untyped_storage(), dtype=dtype, _internal=True)
