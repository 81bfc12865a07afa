"""TorchScript runs without Python's events, so its graph is read to learn what state a call of it can reach."""

from collections.abc import Callable, Collection
from types import MethodType
from typing import Any

import torch

from .native_state import frozen

_CALLS = ("prim::CallMethod", "prim::CallFunction")
_DEEPEST_CALL = 32
_REFUSALS = {
    "prim::PythonOp": "it calls Python from TorchScript",
    **dict.fromkeys(_CALLS, "it makes a call that TorchScript cannot inline"),
    "prim::Print": "it prints from TorchScript",
    "prim::fork": "it forks a task in TorchScript",
    "prim::tolist": "it calls tolist() in TorchScript",
    "aten::storage_offset": "it asks in TorchScript where a tensor lies in its storage",
    "aten::save": "it writes a file from TorchScript",
    "aten::manual_seed": "it seeds the generator from TorchScript",
}
_HOLDERS = (torch.ScriptObject, torch._C.ParameterDict, torch._C.BufferDict)
_IDENTITY_TESTS = ("aten::__is__", "aten::__isnot__")
_ACCESSES = ("prim::GetAttr", "prim::SetAttr")
# What a graph asks of autograd, as the attribute that Python code would name.
_ATTRIBUTES = {"prim::requires_grad": "requires_grad", "prim::grad": "grad", "aten::is_grad_enabled": "requires_grad"}


def is_script(function: object) -> bool:
    return type(function) in (torch.ScriptMethod, torch.jit.ScriptFunction)


def is_read(function: object) -> bool:
    """Whether it is a method by which Python reads what a TorchScript object holds."""
    if type(function) is not MethodType or not issubclass(type(function.__self__), _HOLDERS):
        return False
    return function.__name__ in ("getattr", "items")


def frozen_read(read: Callable[..., object], *arguments: str) -> Callable[[], object]:
    return lambda: frozen(read(*arguments))


def is_mode(holder: object, name: str, moded: Collection[torch.nn.Module]) -> bool:
    """Whether this is the `training` flag of one of the `moded` modules, which is part of a call's signature."""
    scripted = (module._c for module in moded if isinstance(module, torch.jit.ScriptModule))
    return name == "training" and hash(holder) in map(hash, scripted)


class ScriptState:
    """The attributes that a script function names. Calling it gives their present values."""

    def __init__(self, function: Any, moded: Collection[torch.nn.Module]) -> None:
        self.refusal = ""
        self.names: set[str] = set()
        self._moded = moded
        self._owner: Any = getattr(function, "owner", None)
        # Each is an attribute of what an earlier one holds. The owner is number 0.
        self._reads: dict[tuple[int, str], int] = {}
        self._objects: dict[int, Any] = {0: self._owner}
        graph = function.inlined_graph
        # While the executor's optimisations are off, each pass inlines one level of calls.
        for _ in range(_DEEPEST_CALL):
            if any(map(graph.findNode, _CALLS)):
                torch._C._jit_pass_inline(graph)
        self._visit(graph, {next(graph.inputs()).unique(): 0} if self._owner is not None else {})
        self._before = {(holder, name): self._objects[holder].getattr(name) for holder, name in self._reads}

    def __call__(self) -> tuple[object, ...]:
        values = [self._owner]
        for holder, name in self._reads:
            values.append(values[holder].getattr(name))
        return tuple(frozen(value) for number, value in enumerate(values) if number not in self._objects)

    def put_back(self, _: object) -> None:
        for (holder, name), value in self._before.items():
            self._objects[holder].setattr(name, value)

    def _visit(self, block: Any, numbers: dict[int, int]) -> None:
        for node in block.nodes():
            kind = node.kind()
            self.refusal = self.refusal or _REFUSALS.get(kind, "")
            if kind in _IDENTITY_TESTS and all("Tensor" in str(side.type()) for side in node.inputs()):
                self.refusal = self.refusal or "it compares two tensors with `is` in TorchScript"
            if kind in _ATTRIBUTES:
                self.names.add(_ATTRIBUTES[kind])
            if kind in _ACCESSES:
                self._access(node, numbers)
            for inner in node.blocks():
                self._visit(inner, numbers)

    def _access(self, node: Any, numbers: dict[int, int]) -> None:
        holder, name = numbers.get(node.inputsAt(0).unique(), -1), node.s("name")
        if holder not in self._objects:
            self.refusal = self.refusal or f"it uses `{name}` of an object that TorchScript makes or chooses"
            return
        if name == "training":
            self.names.add(name)
        if is_mode(self._objects[holder], name, self._moded):
            return
        number = self._reads.setdefault((holder, name), len(self._reads) + 1)
        if isinstance(value := self._objects[holder].getattr(name), torch.ScriptModule):
            self._objects[number] = value
        numbers.update((output.unique(), number) for output in node.outputs())
