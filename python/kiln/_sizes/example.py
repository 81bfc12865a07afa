"""An example call, with the dimensions that `dynamic_shapes` leaves open."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.export import AdditionalInputs, Dim, ShapesCollection
from torch.export.dynamic_shapes import _DerivedDim, _DimHint

from .. import _C, _records

# A tensor's position among the example's, and one of its dimensions.
type Place = tuple[int, int]

# A trace has at most 64 symbols, and other dimensions need some.
_MOST_ALIKE = 62


class OpenDim(NamedTuple):
    place: Place
    # A `Dim`, one derived from it, or a hint such as `Dim.AUTO`.
    dim: Any
    # The argument's name: "mask", "batch.ids".
    path: str
    # For a hint: the name of its symbol, which all dimensions with that name share.
    name: str | None = None

    @property
    def root(self) -> Dim | None:
        return self.dim.root if isinstance(self.dim, _DerivedDim) else self.dim if isinstance(self.dim, Dim) else None

    @property
    def default_name(self) -> str:
        return f"{'input' if self.path[:1].isdigit() else ''}{self.path}_{self.place[1]}"

    def size_at(self, root_value: int) -> int:
        return int(self.dim.fn(root_value)) if isinstance(self.dim, _DerivedDim) else root_value


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return _C.tensors_in((self.args, self.kwargs))

    @property
    def shapes(self) -> list[list[int]]:
        return [list(tensor.shape) for tensor in self.tensors]

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> "Example":
        return Example(*_C.with_tensors((self.args, self.kwargs), list(tensors)))

    def resized(self, sizes: Mapping[Place, int]) -> "Example":
        """It has dense tensors of its own, whose rows are this one's, cut short or repeated."""
        tensors = []
        for position, tensor in enumerate(self.tensors):
            values = tensor.detach()
            for dim, size in enumerate(tensor.shape):
                if (wanted := sizes.get((position, dim), size)) != size:
                    values = values.index_select(dim, torch.arange(wanted) % size)
            order = range(tensor.dim()) if tensor.is_contiguous() else tensor.clone().dim_order()
            tensors.append(torch.empty_permuted(values.shape, tuple(order), dtype=values.dtype).copy_(values))
        return self.with_tensors(tensors)

    def with_zeros_for_integers(self) -> "Example | None":
        """None where it has no integers."""
        zeros = {id(one): torch.zeros_like(one) for one in self.tensors if one.dtype in (torch.int32, torch.int64)}
        return self.with_tensors([zeros.get(id(one), one) for one in self.tensors]) if zeros else None


def by_place(shapes: Sequence[Sequence[int]]) -> dict[Place, int]:
    return {(position, dim): size for position, shape in enumerate(shapes) for dim, size in enumerate(shape)}


def open_dims(forward: Callable[..., Any], example: Example, dynamic_shapes: Any) -> list[OpenDim]:
    """Reads `dynamic_shapes` as `torch.export` does, except that an argument which is left out is static."""
    if isinstance(dynamic_shapes, AdditionalInputs):
        raise TypeError("kiln.compile: give dynamic_shapes as a dict, a tuple or a ShapesCollection")
    given = example
    # A tensor that is passed twice may be declared in two ways.
    example = example.with_tensors([tensor.detach() for tensor in example.tensors])
    positions = {id(tensor): position for position, tensor in enumerate(example.tensors)}
    arguments = _named_arguments(forward, example, dynamic_shapes)
    if isinstance(dynamic_shapes, ShapesCollection):
        dynamic_shapes = _spell_out(arguments, lambda tensor: dynamic_shapes[given.tensors[positions[id(tensor)]]])
    return [
        OpenDim((positions[id(tensor)], index), dim, path)
        for tensor, path, shape in _declared_tensors(arguments, dynamic_shapes, "")
        for index, dim in _dims_of(tensor, shape, path)
    ]


def within_symbol_limit(example: Example, dims: Sequence[OpenDim]) -> list[OpenDim]:
    """Hints that are alike in more tensors than a trace can have symbols, as in a deep model's cache, share one."""
    shapes = example.shapes
    alike: dict[tuple[int, int], list[OpenDim]] = {}
    for one in dims:
        if one.root is None and one.name is None:
            alike.setdefault((one.place[1], shapes[one.place[0]][one.place[1]]), []).append(one)
    names = {one.place: group[0].default_name for group in alike.values() if len(group) >= _MOST_ALIKE for one in group}
    return [one._replace(name=names.get(one.place, one.name)) for one in dims]


def sizes_above_one(example: Example, dims: Sequence[OpenDim]) -> dict[Place, int]:
    """New sizes for the open dimensions that need them, since `torch.export` takes a size of 1 for a constant."""
    tensors = example.tensors
    sizes = {one.place: tensors[one.place[0]].shape[one.place[1]] for one in dims}
    changed = {one.place: 2 for one in dims if one.root is None and sizes[one.place] == 1}
    for name, root in {one.root.__name__: one.root for one in dims if one.root is not None}.items():
        sharing = [one for one in dims if one.root is not None and one.root.__name__ == name]
        first = sharing[0]
        value = (sizes[first.place] - first.size_at(0)) // (first.size_at(1) - first.size_at(0))
        if not max(root.min, 1) <= value <= root.max or any(one.size_at(value) != sizes[one.place] for one in sharing):
            found = ", ".join(f"{sizes[one.place]} in {one.path} for {one.dim.__name__}" for one in sharing)
            raise ValueError(f"kiln.compile: the example does not fit {root!r} of dynamic_shapes: it has {found}")
        if value == 1 or any(sizes[one.place] == 1 for one in sharing):
            changed |= {one.place: one.size_at(value + 1) for one in sharing}
    return changed


def _named_arguments(forward: Callable[..., Any], example: Example, dynamic_shapes: Any) -> dict[Any, Any]:
    try:
        signature = inspect.signature(forward)
    except (TypeError, ValueError):  # Compiled functions have no signature.
        return dict(enumerate(example.args)) | example.kwargs
    arguments: dict[Any, Any] = {}
    for name, value in signature.bind(*example.args, **example.kwargs).arguments.items():
        kind = signature.parameters[name].kind
        is_named = isinstance(dynamic_shapes, Mapping) and name in dynamic_shapes
        if kind == inspect.Parameter.VAR_KEYWORD and not is_named:
            arguments |= value
        elif kind == inspect.Parameter.VAR_POSITIONAL and _lists_each(dynamic_shapes, len(arguments), example):
            arguments |= dict(enumerate(value, start=len(arguments)))
        else:
            arguments[name] = value
    return arguments


def _lists_each(dynamic_shapes: Any, position: int, example: Example) -> bool:
    """Whether `*args` has an entry for each of its items. `torch.export` wants them in one tuple."""
    if not isinstance(dynamic_shapes, tuple | list) or len(dynamic_shapes) != len(example.args) + len(example.kwargs):
        return False
    entry = dynamic_shapes[position]
    is_nested = isinstance(entry, tuple | list) and any(isinstance(item, dict | tuple | list) for item in entry)
    return not (is_nested and len(example.args) == position + 1 and isinstance(example.args[position], torch.Tensor))


def _items_of(value: Any) -> dict[Any, Any]:
    """What a container holds under each key or position. Nothing for anything else."""
    if type(value) in (list, tuple, dict):
        return value if type(value) is dict else dict(enumerate(value))
    parts = _records.split(value)
    return dict(zip(parts.keys or range(len(parts.children)), parts.children, strict=False)) if parts else {}


def _spell_out(value: Any, shape_of: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return shape_of(value)
    return {key: _spell_out(item, shape_of) for key, item in _items_of(value).items()} or None


def _declared_tensors(value: Any, shapes: Any, path: str) -> Iterator[tuple[torch.Tensor, str, Any]]:
    if shapes is None:
        return
    if isinstance(value, torch.Tensor):
        yield value, path, shapes
        return
    items = _items_of(value)
    if isinstance(shapes, tuple | list) and len(shapes) == len(items):
        shapes = dict(zip(items, shapes, strict=True))
    if not isinstance(shapes, Mapping) or not shapes.keys() <= items.keys():
        holds = f"the entries {list(items)}" if items else "no tensor, and only tensors' sizes can be dynamic"
        raise ValueError(f"kiln.compile: dynamic_shapes gives {shapes!r} for {path or 'the call'}, which has {holds}")
    for key, item in items.items():
        yield from _declared_tensors(item, shapes.get(key), f"{path}.{key}" if path else str(key))


def _dims_of(tensor: torch.Tensor, shape: Any, path: str) -> Iterator[tuple[int, Any]]:
    rank = tensor.dim()
    if isinstance(shape, tuple | list) and len(shape) == rank:
        shape = dict(enumerate(shape))
    if not isinstance(shape, Mapping) or not all(isinstance(index, int) and -rank <= index < rank for index in shape):
        raise ValueError(f"kiln.compile: dynamic_shapes gives {shape!r} for {path}, a tensor of {rank} dimensions")
    for index, dim in shape.items():
        if dim is None or dim == Dim.STATIC or (isinstance(dim, int) and dim == tensor.shape[index]):
            continue
        if not isinstance(dim, Dim | _DimHint) or tensor.shape[index] == 0:
            raise ValueError(
                f"kiln.compile: dynamic_shapes gives {dim!r} for dimension {index} of {path}, whose size is "
                f"{tensor.shape[index]}. Give a torch.export.Dim, for a size of at least 1."
            )
        yield index % rank, dim
