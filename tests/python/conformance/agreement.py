"""What it means for a compiled call to agree with eager. docs/accuracy.md states the same rule."""

import copy
import dataclasses
import functools
import io

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import kiln

# How many times further from the float64 result than eager a result may be.
ERROR_FACTOR = 4
SEED = 7


@dataclasses.dataclass
class Outcome:
    """All that a caller can see of one call."""

    result: object
    arguments: tuple
    error: Exception | None
    generator: torch.Tensor

    def values(self):
        return tree_leaves((self.result, self.arguments))


def copied(tensors):
    """With the same strides and aliases."""
    return copy.deepcopy(tensors) if all(map(_is_strided, tensors)) else tuple(tensor.clone() for tensor in tensors)


def observe(function, arguments):
    """Calls `function` on a copy of `arguments`, from a fixed random state."""
    arguments = copied(arguments)
    torch.default_generator.manual_seed(SEED)
    try:
        result, error = function(*arguments), None
    except Exception as raised:
        result, error = None, raised
    return Outcome(result, arguments, error, torch.get_rng_state())


def in_float64(value):
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).double()
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.dtype == torch.float32 else x, value)


def reference_for(function, arguments):
    """Gives, when asked, the values of the same call in float64."""
    function = in_float64(function)
    return functools.cache(lambda: observe(function, in_float64(arguments)).values())


def assert_same_outcome(got, want, reference, compare_values=True):
    if want.error is not None or got.error is not None:
        assert type(got.error) is type(want.error), f"raised {got.error!r}, and eager {want.error!r}"
        return
    assert torch.equal(got.generator, want.generator), "the random generator is not where eager leaves it"
    ours, theirs = got.values(), want.values()
    assert [_form(value) for value in ours] == [_form(value) for value in theirs], (
        f"{[_form(value) for value in ours]} is not eager's {[_form(value) for value in theirs]}"
    )
    assert _aliases(ours) == _aliases(theirs), f"aliases {_aliases(ours)} are not eager's {_aliases(theirs)}"
    for index, (our, their) in enumerate(zip(ours, theirs, strict=True) if compare_values else ()):
        if isinstance(their, torch.Tensor | float | complex):
            _assert_accurate(our, their, lambda index=index: reference()[index : index + 1])
        else:
            assert our == their, f"{our!r} is not eager's {their!r}"


def reloaded(fast):
    """`fast`, saved and then loaded without its original."""
    file = io.BytesIO()
    kiln.save(fast, file)
    file.seek(0)
    loaded = kiln.load(file)
    assert kiln.original(loaded) is None
    return loaded


def assert_only_generated_code_ran(fast):
    report = kiln.explain(fast)
    assert report.compiled_calls > 0, report
    assert (report.fallback_calls, report.aten_ops) == (0, {}), report


def _is_strided(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _form(value):
    if not _is_strided(value):
        return type(value).__name__
    strides = [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]
    return value.dtype, tuple(value.shape), strides if value.numel() else None


def _aliases(values):
    """For each tensor, the first one that shares its storage."""
    storages = [value.untyped_storage()._cdata for value in values if _is_strided(value) and value.numel()]
    return [storages.index(storage) for storage in storages]


def _assert_accurate(got, want, reference):
    try:
        assert_close(got, want, equal_nan=True)
    except AssertionError:
        # Where terms cancel, two right orders of summing differ by more than that, and float64 has to judge.
        exact = next(iter(reference()), None) if _is_strided(want) and want.dtype == torch.float32 else None
        if not isinstance(exact, torch.Tensor) or exact.shape != want.shape:
            raise
        finite = want.isfinite() & exact.isfinite()
        assert_close(got[~finite], want[~finite], equal_nan=True)
        got, want, exact = got[finite].double(), want[finite].double(), exact[finite].double()
        allowed = ERROR_FACTOR * (want - exact).abs().max() + 1e-5 + 1.3e-6 * exact.abs().max()
        assert_close(got, exact, rtol=0, atol=allowed.item())
