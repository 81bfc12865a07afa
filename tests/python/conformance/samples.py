"""The samples of PyTorch's `op_db` and `module_db`, each with a second set of values.

Importing PyTorch's test internals changes its global settings, so only the process of `run_database.py` does it.
"""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable

import numpy as np
import torch
from agreement import copied
from torch.testing._internal import common_methods_invocations, common_modules
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

# The database seeds inside the call of each random op, which no model does. Here the caller seeds.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


@dataclasses.dataclass
class Sample:
    # Takes the tensors. The other arguments are bound.
    function: Callable
    tensors: tuple
    other_tensors: tuple
    description: str
    # False for an op such as `empty`, of whose result only the dtype, sizes and strides are defined.
    has_defined_values: bool = True
    # By tensor: whether it is one to differentiate by.
    wanted: tuple[bool, ...] = ()


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which of an entry's samples to take."""

    dtype: torch.dtype
    # At most this many, spread evenly.
    limit: int | None = None
    in_place: bool = False
    # PyTorch's longer list, which has extreme values and odd layouts.
    thorough: bool = False
    gradients: bool = False


def operators():
    return {op.full_name: op for op in common_methods_invocations.op_db}


def modules():
    return {module.name: module for module in common_modules.module_db}


def operator_samples(op, choice):
    function = op.inplace_variant if choice.in_place else op.op
    if function is None or choice.dtype not in op.supported_dtypes("cpu"):
        return
    if choice.gradients and not (op.supports_autograd and choice.dtype in op.supported_backward_dtypes("cpu")):
        return
    make = op.reference_inputs if choice.thorough else op.sample_inputs
    for first, second in _twice(lambda: make("cpu", choice.dtype, choice.gradients, set_seed=False), choice.limit):
        call, other = (((each.input, *each.args), each.kwargs) for each in (first, second))
        sample = _sample(lambda template: _bound_function(function, template), call, other)
        sample.has_defined_values = not op.has_nondeterministic_output
        yield sample


def module_samples(info, choice):
    if choice.dtype not in info.supported_dtypes("cpu") or choice.in_place:
        return
    for training in (False, True) if info.train_and_eval_differ else (False,):

        def make(training=training):
            return info.module_inputs_func(info, "cpu", choice.dtype, requires_grad=choice.gradients, training=training)

        for first, second in _twice(make, choice.limit):
            module = info.module_cls(*first.constructor_input.args, **first.constructor_input.kwargs)
            module.to(choice.dtype).train(training)
            call, other = ((each.forward_input.args, each.forward_input.kwargs) for each in (first, second))
            if info.is_lazy:
                module(*_unlinked(call[0]), **_unlinked(call[1]))
            sample = _sample(functools.partial(BoundModule, module), call, other)
            sample.description = f"{first.desc} training={training} {sample.description}"
            yield sample


class Template:
    """A call's arguments, with gaps for its tensors."""

    def __init__(self, call):
        leaves, self.structure = tree_flatten(call, is_leaf=lambda value: isinstance(value, torch.Size))
        self.gaps = [isinstance(leaf, torch.Tensor) for leaf in leaves]
        self.leaves = [None if gap else leaf for gap, leaf in zip(self.gaps, leaves, strict=True)]

    def fill(self, tensors):
        tensors = iter(tensors)
        leaves = [next(tensors) if gap else leaf for gap, leaf in zip(self.gaps, self.leaves, strict=True)]
        return tree_unflatten(leaves, self.structure)


class BoundModule(torch.nn.Module):
    def __init__(self, module, template):
        super().__init__()
        self.module, self.template, self.training = module, template, module.training

    def forward(self, *tensors):
        args, kwargs = self.template.fill(tensors)
        return self.module(*args, **kwargs)


def _bound_function(function, template):
    def call(*tensors):
        args, kwargs = template.fill(tensors)
        return function(*args, **kwargs)

    return call


def _twice(make, limit):
    """Pairs each sample with the one in its place under another seed."""

    def made_with(seed):
        random.seed(0)
        np.random.seed(seed)
        torch.manual_seed(seed)
        return list(make())

    first = made_with(1)
    pairs = list(zip(first, itertools.chain(made_with(2), itertools.cycle(first)), strict=False))
    if limit is None or len(pairs) <= limit:
        return pairs
    return [pairs[(2 * i + 1) * len(pairs) // (2 * limit)] for i in range(limit)]


def _sample(bind, call, other_call):
    tensors, others = _tensors_of(call), _tensors_of(other_call)
    if list(map(_layout, tensors)) != list(map(_layout, others)):
        others = tensors
    if all(tensor.layout == torch.strided for tensor in tensors):
        others = _changed(tensors, copied(others))
    template = Template(call)
    description = str(template.fill(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors))
    wanted = tuple(leaf.requires_grad for leaf in tree_flatten(call)[0] if isinstance(leaf, torch.Tensor))
    return Sample(bind(template), tensors, others, description.replace("torch.", ""), wanted=wanted)


def _unlinked(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value)


def _tensors_of(call):
    return tuple(leaf.detach() for leaf in tree_flatten(call)[0] if isinstance(leaf, torch.Tensor))


def _layout(tensor):
    return tensor.dtype, tensor.shape, tensor.stride() if tensor.layout == torch.strided else tensor.layout


def _changed(tensors, others):
    """Some samples are literals, which no seed changes. Integers after the first tensor are indices, and stay valid."""
    for place, (tensor, other) in enumerate(zip(tensors, others, strict=True)):
        if tensor.is_meta or not torch.equal(tensor, other) or 0 in other.stride():
            continue
        if other.is_floating_point() or other.is_complex():
            other.mul_(0.75)
        elif place == 0:
            other.copy_(~other if other.dtype == torch.bool else other.flatten().roll(1).view(other.shape) // 2)
    return others
