"""`kiln.compile`, and the questions that can be asked of what it returns."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypedDict, Unpack, overload

import torch

from . import _C
from ._errors import Error
from ._wrapper.base import Wrapper, host_of
from ._wrapper.host import Host, is_training
from ._wrapper.making import wrap
from ._wrapper.methods import check_methods
from ._wrapper.options import OPTION_NAMES, set_options

_NO_TARGET: Any = object()
_EQUIVALENTS = {
    "fullgraph": "use strict=True, which raises where a call would fall back to the original",
    "dynamic": "give example_inputs and dynamic_shapes, or leave it out, and each new shape is traced",
    "mode": "kiln always runs its fastest kernels; the nearest option is frozen_weights=True",
    "backend": "kiln has one backend, its own",
    "options": f"kiln has example_inputs, dynamic_shapes, methods, {', '.join(OPTION_NAMES)}",
    "disable": "call kiln.original(fast) to run the model without kiln",
}


class _Options(TypedDict, total=False):
    example_inputs: tuple[Any, ...] | Mapping[str, Any] | None
    dynamic_shapes: Any
    methods: Iterable[str]
    frozen_weights: bool
    strict: bool
    threads: int
    max_plans: int
    winograd: bool
    compile_on_call: bool
    precision: str | None
    full_precision: Iterable[str]


@overload
def compile(target: torch.export.ExportedProgram, **options: Unpack[_Options]) -> torch.nn.Module: ...
@overload
def compile[Target: Callable[..., Any]](target: Target, **options: Unpack[_Options]) -> Target: ...
@overload
def compile[Target: Callable[..., Any]](**options: Unpack[_Options]) -> Callable[[Target], Target]: ...
def compile(
    target: Any = _NO_TARGET,
    *,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    methods: Iterable[str] = (),
    frozen_weights: bool = False,
    strict: bool = False,
    threads: int = 0,
    max_plans: int = 64,
    winograd: bool = True,
    compile_on_call: bool = True,
    precision: str | None = None,
    full_precision: Iterable[str] = (),
    **unknown: Any,
) -> Any:
    """Returns a faster `target` that can still be pickled, copied and saved. It is also a decorator.

    A module's wrapper is an instance of the module's class, and shares its parameters and attributes. Each new kind of
    call is traced and compiled when it is first made.

    Args:
        target: A module, an `ExportedProgram` or any other callable.
        example_inputs: A tuple of arguments, or a dict of keyword arguments. Their inference trace is recorded at
            once, so that a wrapper which is saved before any call runs without its class.
        dynamic_shapes: Ranges for the sizes of `example_inputs`, in `torch.export`'s form. One trace serves them all.
        methods: The names of a module's other methods that are each to be traced whole, and saved.
        frozen_weights: Promises that weights which kiln cannot watch, as in shared memory, do not change.
        strict: Raises `NotTraceable` where a call would otherwise fall back to the original.
        threads: The most threads that one call uses; 0 follows `torch.get_num_threads()`.
        max_plans: How many compiled plans are kept.
        winograd: Lets 3x3 convolutions use Winograd's method, which is faster and rounds a little worse.
        compile_on_call: With False, only `kiln.warm_up` compiles, and a call that finds no plan falls back.
        precision: "bfloat16", "int8" or "int4" trades accuracy for speed in products, recurrent layers and
            convolutions. `kiln.precision_error` says how much.
        full_precision: The dotted names of modules or weights that `precision` leaves alone.
    """
    for name in unknown:
        advice = f"it is torch.compile's; {_EQUIVALENTS[name]}" if name in _EQUIVALENTS else _EQUIVALENTS["options"]
        raise TypeError(f"kiln.compile has no option {name!r}: {advice}")
    if dynamic_shapes is not None and example_inputs is None:
        raise Error("kiln.compile: dynamic_shapes needs example_inputs, whose sizes it leaves open")
    values = (frozen_weights, strict, threads, max_plans, winograd, compile_on_call, precision, full_precision)
    options = set_options(_C.Options(), dict(zip(OPTION_NAMES, values, strict=True)), "compile")
    names = [name for name in dict.fromkeys([methods] if isinstance(methods, str) else methods) if name != "forward"]
    decorator = functools.partial(
        _compile, options=options, example_inputs=example_inputs, dynamic_shapes=dynamic_shapes, methods=names
    )
    return decorator if target is _NO_TARGET else decorator(target)


def original(fast: Any) -> Any:
    """The object that was compiled, or None where only its traces were loaded."""
    return host_of(fast, "original").original


def reset(fast: Any) -> None:
    """Forgets the plans, and the traces too where there is an original. It is for changes that no guard can see."""
    host = host_of(fast, "reset")
    for one in (host, *host.methods.values()):
        one.reset()
        one.earlier_traces.clear()
        one.last_run.calls_that_rebuilt.clear()
        one.last_run.calls_with_state.clear()
    host.adapter = None
    if host.declared is not None:
        _declare(host, *host.declared)


def _compile(target: Any, options: _C.Options, example_inputs: Any, dynamic_shapes: Any, methods: list[str]) -> Wrapper:
    if methods:
        check_methods(target._kiln_original if isinstance(target, Wrapper) else target, methods)
    if isinstance(target, torch.export.ExportedProgram):
        from ._sizes.programs import compile_program

        if dynamic_shapes is not None:
            raise TypeError("kiln.compile: an ExportedProgram has the ranges that it was exported with")
        return compile_program(target, options, None if example_inputs is None else _as_call(example_inputs))
    if isinstance(target, type) and issubclass(target, torch.nn.Module):
        raise TypeError(f"kiln.compile takes a module, not the class {target.__name__}: pass an instance of it")
    if not callable(target):
        raise TypeError(f"kiln.compile takes a module or another callable, not a {type(target).__name__}")
    if isinstance(target, Wrapper) and target._kiln_original is None:
        if dynamic_shapes is not None:
            raise Error("kiln.compile: dynamic_shapes needs the original, and this model runs from its traces")
        return target
    wrapper = wrap(target._kiln_original if isinstance(target, Wrapper) else target, options, methods)
    host = wrapper._kiln
    if dynamic_shapes is not None:
        host.declared = (*_as_call(example_inputs), dynamic_shapes)
        _declare(host, *host.declared)
    elif example_inputs is not None:
        _record(host, functools.partial(host.record_example, *_as_call(example_inputs)))
    return wrapper


def _declare(host: Host, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> None:
    from ._sizes.declaring import Declaration
    from ._sizes.example import Example, open_dims

    with torch.inference_mode(False):
        example = Example(args, kwargs)
        _record(host, Declaration(host, example, open_dims(host.forward, example, dynamic_shapes)))


@torch.no_grad()
def _record(host: Host, record: Callable[[], None]) -> None:
    """A module that is in eval mode already keeps the modes of its parts, such as a dropout that was left on."""
    if host.module is not None and is_training(host.module):
        with _in_eval_mode(host.module):
            record()
        if host.last_run.depended_on_mode:
            return
    # A model that never asks its mode is often left in training mode, and its file should run as it is.
    record()


def _as_call(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, torch.Tensor):
        return (example_inputs,), {}
    raise TypeError(
        "kiln.compile: example_inputs must be a tuple of arguments or a dict of keyword arguments, "
        f"not a {type(example_inputs).__name__}"
    )


@contextlib.contextmanager
def _in_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    modes = [(part, is_training(part)) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        module.train()
        for part, mode in modes:
            part.training = mode
