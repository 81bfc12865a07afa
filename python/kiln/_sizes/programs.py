"""An `ExportedProgram` as the target of `kiln.compile`."""

import contextlib
import inspect
from typing import Any

import torch
from torch.export import ExportedProgram

from .. import _C
from .._wrapper.bare import restore_bare
from .._wrapper.base import Wrapper
from .._wrapper.making import wrap
from .declaring import declare
from .example import Example
from .expressions import Unsupported
from .importing import import_program
from .transforms import with_plain_ops


@torch.no_grad()
def compile_program(
    program: ExportedProgram, options: _C.Options, call: tuple[tuple[Any, ...], dict[str, Any]] | None
) -> Wrapper:
    """The wrapper runs from a trace of the program, as a loaded one does.

    Where no one trace can stand for the program, as where tensor values decide a size, its module is the original.
    """
    call = call or program.example_inputs
    if call is None:
        raise TypeError("kiln.compile: this ExportedProgram holds no example inputs, so pass example_inputs")
    args, kwargs = call
    # The program counts its tensors in the order in which it was given its keywords.
    keywords = program.call_spec.in_spec.child(1).context
    example = Example(tuple(args), {name: kwargs[name] for name in keywords if name in kwargs} | kwargs).resized({})

    with contextlib.suppress(Unsupported):
        plain = with_plain_ops(program)
        module = _module_of(plain, check_guards=False)
        trace = import_program(plain, module, ())
        host = wrap(module, options)._kiln
        if trace.symbols:
            declare(host, example, trace)
        else:
            host.record_example(example.args, example.kwargs)
        state = host.snapshot()
        state.name = "ExportedProgram"
        return restore_bare(state)
    wrapper = wrap(_module_of(program, check_guards=True), options)
    wrapper._kiln.record_example(example.args, example.kwargs)
    return wrapper


def _module_of(program: ExportedProgram, *, check_guards: bool) -> torch.fx.GraphModule:
    module = program.module(check_guards=check_guards)
    if guards := getattr(module, "_guards_fn", None):
        # Their decorator changes Dynamo's settings on each call, which no trace can stand for.
        held = inspect.getclosurevars(guards.forward).nonlocals.values()
        guards.forward = next(filter(inspect.isfunction, held), guards.forward)
    # A program does what it was exported to do, and its `eval` only raises an error.
    for part in module.modules():
        part.training = False
    return module
