"""A wrapper that was loaded without its original, and so runs from its traces alone."""

import functools
from typing import Any, Self

import torch

from .. import _C
from .._C import Row, RowKind
from .._errors import Error, InputMismatch
from .._guards import checks
from .base import Wrapper
from .function import CompiledFunction
from .generating import generate
from .host import Host
from .module import blank_module_wrapper
from .table import rows_of


class Traced(torch.nn.Module):
    """Holds the saved tensors under the original's names."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise Error(
            "kiln: this is a part of a model that was loaded without its original; only the whole can be called"
        )

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            host = None if name.startswith("_") else getattr(self, "_kiln", None)
            if host is not None and name in host.methods:
                return functools.partial(_call_method, host.methods[name])
            if host is not None and name == "generate":
                return functools.partial(generate, host.new_decoder, host.generation)
            raise

    def train(self, mode: bool = True) -> Self:
        # Where the saved modules were in different modes, these hold until a mode is chosen for the whole.
        vars(self).pop("_saved_modes", None)
        return super().train(mode)


def _call_method(host: Host, /, *args: Any, **kwargs: Any) -> Any:
    return _C.call(host, None, args, kwargs)


class BareHost(Host):
    def __init__(self, state: _C.State, commons: _C.Commons | None = None, module: Traced | None = None) -> None:
        """A method's host is given the `module` of the whole."""
        super().__init__(state, None, commons=commons)
        rows = [row for row in state.rows if row.kind != RowKind.CONSTANT]
        self._mode_count = len(state.training)
        self._module = _stand_in(rows, state.training) if module is None and (state.training or rows) else module
        self.methods = {name: BareHost(state.of_method(name), self.commons(), self._module) for name in state.methods}
        self.generation = state.generation
        self._language_model = _C.LanguageModel(state) if state.generation else None
        self._opaque = state.original
        names = {id(row.tensor): row.name for row in rows}
        self._opaque_names = [names.get(id(tensor), "") for tensor in self._opaque.tensors]
        # For each name of a tied weight but one, that one.
        self._ties = {row.name: names[id(row.tensor)] for row in rows if row.name != names[id(row.tensor)]}

    @property
    def module(self) -> torch.nn.Module | None:
        return self._module

    def new_decoder(self) -> _C.Decoder:
        # Without a language model, this raises the error that says how to save one.
        model = self._language_model or _C.LanguageModel(_C.State(self.report().name, self.options()))
        return _C.Decoder(model, lambda name, tensors: _call_method(self.methods[name], *tensors))

    def parameters(self) -> str:
        return self.traced_parameters()

    def modes(self) -> list[bool]:
        if self._module is None:
            return []
        if len(set(super().modes())) > 1:
            raise Error("kiln: a model that was loaded without its original takes train() and eval() only as a whole")
        return list(vars(self._module).get("_saved_modes", [self._module.training] * self._mode_count))

    def check_ties(self) -> list[checks.Check]:
        """A trace reads a tied weight under one of its names, so tensors that are assigned to them must stay equal."""
        now = {row.name: row.tensor for row in rows_of(self._module)}
        found: list[checks.Check] = []
        for name, other in self._ties.items():
            if name in now and other in now and now[name] is not now[other]:
                are_equal = functools.partial(_are_equal, now[name], now[other])
                if not are_equal():
                    raise InputMismatch(
                        f"kiln: {name} and {other} were one tensor when the model was traced, and now differ. Tie them "
                        "again, or load the model with its original."
                    )
                found.append(checks.Probe(are_equal, True))
        return found

    def tied_again(self, rows: list[Row]) -> list[Row]:
        """Nothing else would tell whoever loads these rows which of them must stay equal."""
        tensors = {row.name: row.tensor for row in rows}
        return [row._replace(tensor=tensors[self._ties.get(row.name, row.name)]) for row in rows]

    def opaque_original(self) -> _C.SavedOriginal:
        """The pickle and appendix that the file held, with the tensors that now stand where its own did."""
        now = {row.name: row.tensor for row in rows_of(self._module)}
        tensors = [now.get(name, tensor) for name, tensor in zip(self._opaque_names, self._opaque.tensors, strict=True)]
        return self._opaque._replace(tensors=tensors)


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and (first.is_set_to(second) or torch.equal(first, second))


def _stand_in(rows: list[Row], modes: list[bool]) -> Traced:
    root = Traced()
    for kind, name, tensor in rows:
        *path, leaf = name.split(".")
        module: Any = root
        for part in path:
            module = module._modules.get(part) or module._modules.setdefault(part, Traced())
        if kind == RowKind.PARAMETER:
            if type(tensor) is torch.Tensor:
                tensor.__class__ = torch.nn.Parameter
            module._parameters[leaf] = tensor
        else:
            module._buffers[leaf] = tensor
            if kind == RowKind.NON_PERSISTENT_BUFFER:
                module._non_persistent_buffers_set.add(leaf)
    root.train(bool(modes) and modes[0])
    if len(set(modes)) > 1:
        vars(root)["_saved_modes"] = modes
    return root


def restore_bare(state: _C.State, commons: _C.Commons | None = None) -> Wrapper:
    host = BareHost(state, commons)
    wrapper = blank_module_wrapper(Traced) if host.module is not None else CompiledFunction()
    wrapper._kiln_attach(host)
    return wrapper
