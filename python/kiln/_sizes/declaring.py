"""Gives a wrapper the traces that serve the ranges of sizes which `dynamic_shapes` declares."""

import contextlib
from collections.abc import Sequence

import torch

from .._errors import Error, FormatError, NotTraceable
from .._wrapper.host import Host
from .covering import Cover, Piece, first_that_runs
from .example import Example, OpenDim, Place, sizes_above_one, within_symbol_limit
from .expressions import Unsupported
from .importing import SymbolicTrace
from .proving import drop_needless_conditions, prove


class Declaration:
    """Calling it declares the ranges for the modes that the module is in. It exports the model only the first time.

    With `all_sizes`, the other sides of the model's branches on its sizes get traces too.
    """

    def __init__(self, host: Host, example: Example, dims: Sequence[OpenDim], *, all_sizes: bool = False) -> None:
        self._host = host
        self._given = example
        self._dims = within_symbol_limit(example, dims)
        self._all_sizes = all_sizes
        self._example = example.resized({})
        self._pieces: list[Piece] = []

    def __call__(self) -> None:
        host = self._host
        try:
            if torch.is_autocast_enabled("cpu"):
                raise Unsupported("it is called under autocast. Convert the model with .to(), or give it a precision")
            self._pieces = self._pieces or self._prove()
            _add(host, self._pieces[0])
        except (Unsupported, FormatError) as reason:
            message = f"kiln.compile: {host.report().name} cannot have these dynamic sizes, because {reason}"
            raise NotTraceable(message + _advice(host)) from reason
        for piece in self._pieces[1:]:
            with contextlib.suppress(NotTraceable, FormatError):
                _add(host, piece)

    def _prove(self) -> list[Piece]:
        if not self._dims:
            return [Piece(self._example, None)]
        exported, captures = self._enlarged_example()
        trace = prove(self._host, exported, self._dims, captures)
        if not trace.symbols:
            return [Piece(self._example, None)]
        self._check_repeats(trace)
        others = Cover(self._host, exported, trace, self._dims, all_sizes=self._all_sizes).search()
        pieces = [Piece(self._example if trace.fits(self._example.shapes) else exported, trace), *others]
        _leave_out_rejected_zeros(pieces)
        return pieces + _for_contiguous_inputs(pieces)

    def _enlarged_example(self) -> tuple[Example, list[torch.Tensor]]:
        """With the tensors that the model reads. A size of 1 under `Dim.AUTO` stays where the model insists on it."""
        sizes = sizes_above_one(self._example, self._dims)
        optional = {one.place for one in self._dims if one.root is None and one.dim.type == torch.export.Dim.AUTO.type}
        optional &= sizes.keys()
        *attempts, last = [set[Place](), {place for place in optional if place[1] > 0}, optional]
        for kept in (kept for kept in attempts if kept != last):
            example = self._example.resized({place: size for place, size in sizes.items() if place not in kept})
            with contextlib.suppress(RuntimeError, ValueError, AssertionError):
                return example, self._host.dry_run(example.args, example.kwargs)
        example = self._example.resized({place: size for place, size in sizes.items() if place not in last})
        if sizes.keys() == last:
            return example, self._host.dry_run(example.args, example.kwargs)
        try:
            return first_that_runs(self._host, example)
        except Error:
            raise
        except Exception as error:
            raise Unsupported(f"it fails when the example's sizes of 1 are made 2: {error}") from error

    def _check_repeats(self, trace: SymbolicTrace) -> None:
        """Export is given tensors that are all distinct, so it follows `if key is query` without a guard."""
        given = self._given
        if len(set(map(id, given.tensors))) < len(given.tensors) and trace.fits(given.shapes):
            built = trace.build(_input_order(self._host, self._example))
            if clause := self._host.difference(given.args, given.kwargs, built, trace.captures):
                raise Unsupported(f"where it is given one tensor twice, as in the example, {clause}")


def declare(host: Host, example: Example, trace: SymbolicTrace) -> None:
    """The trace's inputs stand beside the example's tensors."""
    host.declare(example.args, example.kwargs, trace.build(_input_order(host, example)), trace.captures)


def _add(host: Host, piece: Piece) -> None:
    if piece.trace:
        declare(host, piece.example, piece.trace)
    else:
        host.record_example(piece.example.args, piece.example.kwargs)


def _input_order(host: Host, example: Example) -> list[int]:
    positions = {id(tensor): position for position, tensor in enumerate(example.tensors)}
    return [positions[id(tensor)] for tensor in host.inputs_of(example.args, example.kwargs)]


def _leave_out_rejected_zeros(pieces: Sequence[Piece]) -> None:
    """A `Dim` starts at 0 unless it is told otherwise, and many models raise an error there."""
    if any(0 in shape for piece in pieces for shape in piece.example.shapes):
        return
    for trace in (piece.trace for piece in pieces if piece.trace):
        for symbol, one in trace.symbols.items():
            if one.lowest == 0 and not trace.allows({symbol.name: 0}):
                one.lowest = 1
        drop_needless_conditions(trace)


def _for_contiguous_inputs(pieces: Sequence[Piece]) -> list[Piece]:
    """A file copies an input into the layout of a trace's example, and the outputs would then have that layout too."""
    return [
        Piece(example.with_tensors([tensor.contiguous() for tensor in example.tensors]), trace)
        for example, trace in pieces
        if not all(tensor.is_contiguous() for tensor in example.tensors) and not (trace and trace.depends_on_strides)
    ]


def _advice(host: Host) -> str:
    if any(isinstance(module, torch.jit.ScriptModule) for module in host.modules()):
        return "\nTorchScript fixes each size that it reads. Leave dynamic_shapes out, and each new shape is traced."
    return ""
