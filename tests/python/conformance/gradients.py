"""Turns a forward pass into a call that gives gradients, which `agreement` can then compare as it does any result."""

import torch
from torch.utils._pytree import tree_leaves


class Differentiated(torch.nn.Module):
    """Gives the outputs of `function`, and the gradients of its parameters and of those tensors that are `wanted`."""

    def __init__(self, function, wanted, copy=None):
        super().__init__()
        self.function, self.wanted, self.copy = function, wanted, copy or _Copy.apply

    def forward(self, *tensors):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_(wanted) for x, wanted in zip(tensors, self.wanted, strict=True)]
            # A leaf may not be written, and a view of all of it would hide its strides.
            arguments = [self.copy(x) if x.requires_grad else x for x in leaves]
            outputs = [value for value in tree_leaves(self.function(*arguments)) if isinstance(value, torch.Tensor)]
            ends = [output for output in outputs if output.requires_grad]
            sources = [x for x in (*leaves, *self.parameters()) if x.requires_grad]
            gradients = torch.autograd.grad(ends, sources, list(map(_seed, ends)), allow_unused=True) if ends else ()
        forms = [None if gradient is None else (gradient.dtype, tuple(gradient.shape)) for gradient in gradients]
        return [output.requires_grad for output in outputs], list(map(_packed, outputs)), forms, _joined(gradients)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.__deepcopy__({}).detach() if x.layout == torch.strided else x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def _seed(output):
    """Small whole numbers, which are the same in any dtype and differ from call to call with the random state."""
    values = torch.randint(-2, 3, output.shape).to(output.dtype)
    return values if output.layout == torch.strided else torch.ones_like(output)


def _joined(gradients):
    """One gradient can be what is left of terms as large as the others, so their rounding is judged together."""
    flat = [_packed(gradient).flatten() for gradient in gradients if gradient is not None]
    return torch.cat(flat) if flat else None


def _packed(tensor):
    return tensor.detach().to_dense().clone(memory_format=torch.contiguous_format)
