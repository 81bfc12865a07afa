"""A module's parameters and buffers as the rows of a wrapper's table."""

from collections.abc import Iterator

import torch

from .._C import Row, RowKind


def rows_of(module: torch.nn.Module | None) -> list[Row]:
    """In the order and under the keys of `state_dict()`, with a row for each name of a tied weight."""
    return list(_rows(module, "", ())) if module is not None else []


def _rows(module: torch.nn.Module, prefix: str, ancestors: tuple[int, ...]) -> Iterator[Row]:
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield Row(RowKind.PARAMETER, prefix + name, parameter)
    for name, buffer in module._buffers.items():
        if buffer is not None:
            persistent = name not in module._non_persistent_buffers_set
            yield Row(RowKind.BUFFER if persistent else RowKind.NON_PERSISTENT_BUFFER, prefix + name, buffer)
    ancestors += (id(vars(module)),)
    for name, child in module._modules.items():
        if child is not None and id(vars(child)) not in ancestors:
            yield from _rows(child, f"{prefix}{name}.", ancestors)
