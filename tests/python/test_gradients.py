"""Gradients through a wrapper are eager's, and an output is never silently detached."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
import models
from support import compiled_calls, ignoring, saved


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class ReversedWithoutContext(Reversed):
    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


class Reversing:
    """Indexing it applies a custom function, with no call that Python's monitoring reports."""

    __getitem__ = Reversed.apply


def partly_without_gradients(linear, x):
    with torch.no_grad():
        scale = linear(x).abs()
    return linear(x) * scale


def with_inner_gradient(linear, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(linear(x).tanh().sum(), x, create_graph=True)
    return slope


def with_gradient_hook(linear, x):
    y = linear(x)
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient * 3)
    return y.tanh()


FORWARDS = {
    "plain": lambda linear, x: linear(x).tanh(),
    "custom_function": lambda linear, x: Reversed.apply(linear(x)).tanh(),
    "custom_function_last": lambda linear, x: ReversedWithoutContext.apply(linear(x).tanh()),
    "custom_function_unseen": lambda linear, x: Reversing()[linear(x)].tanh(),
    "no_grad": partly_without_gradients,
    "detach": lambda linear, x: linear(x) * linear(x).detach(),
    "data": lambda linear, x: linear(x) * linear(x).data,
    "inner_grad": with_inner_gradient,
    "gradient_hook": with_gradient_hook,
}


class Around(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.linear, self.compute = nn.Linear(4, 4), compute

    def forward(self, x):
        return self.compute(self.linear, x)


def gradients(model, x):
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", FORWARDS)
def test_gradients_are_eagers_after_an_inference_trace(kind, training):
    model = Around(FORWARDS[kind]).train(training)
    fast = kiln.compile(model)
    with ignoring(kiln.FallbackWarning):
        with torch.no_grad():
            fast(torch.randn(2, 4))
        for _ in range(3):
            x = torch.randn(2, 4)
            assert_close(gradients(fast, x), gradients(model, x))


@pytest.mark.parametrize("kind", FORWARDS)
def test_a_file_without_its_original_gives_eagers_gradients_or_an_error(kind):
    model = Around(FORWARDS[kind]).eval()
    with ignoring(kiln.FallbackWarning), ignoring(kiln.SaveWarning):
        bare = kiln.load(saved(kiln.compile(model, example_inputs=(torch.randn(2, 4),))))
    x = torch.randn(2, 4)
    if kind.startswith("custom_function") or kind in ("no_grad", "inner_grad", "gradient_hook"):
        with pytest.raises(RuntimeError, match="cannot give gradients|stored: nothing"):
            gradients(bare, x)
    else:
        assert_close(gradients(bare, x), gradients(model, x))


def test_a_trace_recorded_with_gradients_keeps_the_models_own_no_grad_block():
    model = Around(partly_without_gradients).eval()
    fast = kiln.compile(model)
    fast(torch.randn(2, 4))
    x = torch.randn(2, 4)
    assert_close(gradients(kiln.load(saved(fast)), x), gradients(model, x))


def test_a_caller_that_forgot_no_grad_runs_compiled_and_can_differentiate_twice():
    model = models.mlp().eval()
    fast = kiln.compile(model)
    fast(torch.randn(2, 4, requires_grad=True))
    x = torch.randn(2, 4, requires_grad=True)

    def second_derivative(function):
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), [x, model[0].weight])

    with compiled_calls(fast):
        assert_close(second_derivative(fast), second_derivative(model))


def test_a_backward_hook_on_a_child_fires():
    fast = kiln.compile(models.mlp().eval())
    seen = []
    fast[2].register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs))
    with ignoring(kiln.FallbackWarning):
        with torch.no_grad():
            fast(torch.randn(2, 4))
        for _ in range(3):
            fast(torch.randn(2, 4)).sum().backward()
    assert len(seen) == 3


def test_function_transforms_are_as_eager():
    model = models.mlp().eval()
    fast = kiln.compile(model)
    x = torch.randn(5, 4)
    weights = {name: torch.randn_like(value) for name, value in model.named_parameters()}

    def transformed(function):
        return (
            torch.func.vmap(function)(x),
            torch.func.grad(lambda row: function(row).sum())(x[0]),
            torch.func.jvp(function, (x[0],), (x[1],)),
            torch.func.functional_call(function, weights, x[0]),
            function(x[0]),
        )

    with torch.no_grad():
        fast(x[0])
    with ignoring(kiln.FallbackWarning):
        assert_close(transformed(fast), transformed(model))


def train(model):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model(models.images()).square().mean())
        losses[-1].backward()
        optimizer.step()
    return losses, dict(model.state_dict())


def test_training_gives_eagers_losses_weights_and_buffers():
    model = models.Cnn()
    twin = copy.deepcopy(model)
    assert_close(train(kiln.compile(model)), train(twin))


def test_training_from_a_file_without_its_original_is_as_eager():
    model = models.Cnn()
    fast = kiln.compile(model, example_inputs=(models.images(),))
    with torch.no_grad():
        fast(models.images())
    assert_close(train(kiln.load(saved(fast))), train(model))
