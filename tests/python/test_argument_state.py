"""What forward reads of a tensor argument beyond its signature takes effect."""

import operator
from typing import Protocol, runtime_checkable

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
from support import assert_as_eager, compiled_calls, ignoring, running_the_original

pytestmark = pytest.mark.usefixtures("no_grad")


@runtime_checkable
class HasGain(Protocol):
    gain: float


def with_gain(gain):
    x = torch.randn(3)
    x.gain = gain
    return x


@pytest.mark.parametrize(
    "read",
    [
        lambda x: getattr(x, "gain", 2.0),
        lambda x: x.gain if hasattr(x, "gain") else 2.0,
        lambda x: (lambda key, default: getattr(x, key, default))("niag"[::-1], 2.0),
        lambda x: operator.attrgetter("niag"[::-1])(x) if vars(x) else 2.0,
        lambda x: 3.0 if isinstance(x, HasGain) else 2.0,
        lambda x: getattr(x, "niag"[::-1], 2.0),
        lambda x: sum(vars(x).values(), 2.0),
        lambda x: sum(x.__dict__.values(), 2.0),
    ],
)
@pytest.mark.parametrize("in_list", [False, True])
def test_an_attribute_that_only_a_later_argument_has_takes_effect(read, in_list):
    fast = kiln.compile((lambda xs: xs[0] * read(xs[0])) if in_list else (lambda x: x * read(x)))
    pack = (lambda x: [x]) if in_list else (lambda x: x)
    assert_as_eager(fast, pack(torch.randn(3)))
    with running_the_original(fast, "the attribute `gain` of a tensor"):
        for gain in (5.0, 6.0, 7.0):
            x = with_gain(gain)
            assert_close(fast(pack(x)), x * read(x))


def test_an_attribute_of_an_argument_that_forward_does_not_name_costs_no_trace():
    fast = kiln.compile(lambda x: x * getattr(x, "gain", 2.0))
    assert_as_eager(fast, torch.randn(3))
    x = torch.randn(3)
    x.label = "cat"
    with compiled_calls(fast):
        assert_close(fast(x), x * 2)
    assert kiln.explain(fast).traces == 1


def test_a_computed_name_may_ask_about_gradients():
    fast = kiln.compile(lambda x: x * (2 + getattr(x, "darg_seriuqer"[::-1])))
    assert_as_eager(fast, torch.randn(3))
    x = torch.randn(3, requires_grad=True)
    assert_close(fast(x), x * 3)


def test_the_gradient_of_an_argument_is_never_an_earlier_calls():
    fast = kiln.compile(lambda x: x * 2 if x.grad is None else x - x.grad)
    assert_as_eager(fast, torch.randn(3))
    with ignoring(kiln.FallbackWarning):
        for _ in range(3):
            x = torch.randn(3)
            x.grad = torch.randn(3)
            assert_close(fast(x), x - x.grad)


def test_the_attributes_of_a_tensor_inside_a_container_take_effect():
    fast = kiln.compile(lambda batch: batch["x"] * sum(batch["x"].__dict__.values(), 2.0))
    assert_as_eager(fast, {"x": torch.randn(3)})
    x = with_gain(5.0)
    with running_the_original(fast, "`gain`"):
        assert_close(fast({"x": x}), x * 7)


@pytest.mark.parametrize("read", [lambda x: getattr(x, "gain", 2.0), lambda x: x.__dict__.pop("gain", 2.0)])
def test_an_attribute_of_the_first_argument_leaves_plain_ones_compiled(read):
    fast = kiln.compile(lambda x: x * read(x))
    with running_the_original(fast, "`gain`"):
        for gain in (5.0, 6.0, 7.0):
            x = with_gain(gain)
            assert_close(fast(x), x * gain)
    assert_as_eager(fast, torch.randn(3))


@pytest.mark.parametrize("on_argument", [False, True])
def test_an_attribute_that_forward_sets_is_set_on_every_call(on_argument):
    def label(x):
        y = x + 1
        setattr(x if on_argument else y, f"layer{x.dim()}", 7)
        return y

    fast = kiln.compile(label)
    with running_the_original(fast, "`layer1`"):
        for _ in range(3):
            x = torch.randn(3)
            y = fast(x)
            assert (x if on_argument else y).layer1 == 7


def parameter():
    return nn.Parameter(torch.randn(3), requires_grad=False)


@pytest.mark.parametrize(
    ("ask", "make_other"),
    [
        (lambda x: isinstance(x, nn.Parameter), parameter),
        (lambda x: type(x) is torch.Tensor, parameter),
        (lambda x: next(map(type, [x])) is torch.Tensor, parameter),
        (lambda x: x.__class__ is torch.Tensor, parameter),
        (lambda x: x._version, lambda: torch.randn(3).add_(1)),
        (lambda x: x.is_shared(), lambda: torch.randn(3).share_memory_()),
        (lambda x: x._is_view(), lambda: torch.randn(2, 3)[0]),
        (lambda x: x._base is None, lambda: torch.randn(2, 3)[0]),
    ],
)
def test_a_property_that_the_signature_lacks_takes_effect(ask, make_other):
    fast = kiln.compile(lambda x: x * (2 + ask(x)))
    for make in (lambda: torch.randn(3), make_other):
        fast(make())
        x = make()
        with compiled_calls(fast):
            assert_close(fast(x), x * (2 + ask(x)))


class Versioned(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (self._version + object.__getattribute__(self, "in_features"))


def test_a_models_own_version_is_not_taken_for_a_tensors():
    model, x = Versioned(3, 3).eval(), torch.randn(3)
    fast = kiln.compile(model)
    for model.unrelated in range(3):
        x.add_(1)
        model.weight.add_(1)
        assert_as_eager(fast, x)
    assert kiln.explain(fast).traces == 1


def test_a_transformers_model_is_compiled_for_an_argument_with_an_unrelated_attribute():
    from transformers import BertConfig, BertModel

    config = BertConfig(vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    model = BertModel(config).eval()
    fast = kiln.compile(model)
    for ids in torch.randint(1, 50, (3, 1, 5)):
        ids.source = "a file"
        with compiled_calls(fast):
            assert_close(fast(input_ids=ids)[0], model(input_ids=ids)[0])


def test_a_retained_gradient_is_never_an_earlier_calls():
    fast = kiln.compile(lambda x: x * 2 if x.grad is None else x - x.grad)
    with ignoring(kiln.FallbackWarning):
        for gradient in (None, *torch.randn(3, 3)):
            with torch.enable_grad():
                x = torch.randn(3, requires_grad=True) * 2
                x.retain_grad()
                if gradient is not None:
                    x.backward(gradient)
            assert_close(fast(x), x * 2 if gradient is None else x - gradient)


@pytest.mark.parametrize("identify", [lambda x: id(x), lambda x: next(map(id, [x]))])
def test_a_table_keyed_on_identity_is_asked_on_every_call(identify):
    known = torch.randn(3)
    gains = {id(known): 5}
    fast = kiln.compile(lambda x: x * gains.get(identify(x), 2))
    with running_the_original(fast, "`id`"):
        for x in (known, torch.randn(3), known):
            assert_close(fast(x), x * (5 if x is known else 2))


def test_a_new_parameter_comes_back_as_one():
    fast = kiln.compile(lambda x: nn.Parameter(x * 2, requires_grad=False))
    with running_the_original(fast, "Parameter"):
        assert [type(fast(torch.randn(3))) for _ in range(3)] == [nn.Parameter] * 3


def test_an_attribute_of_a_tokenizers_batch_takes_effect():
    from transformers import BatchEncoding, BatchFeature

    for cls in (BatchEncoding, BatchFeature):
        fast = kiln.compile(lambda batch: batch["x"] * getattr(batch, "gain", 2.0))
        fast(cls({"x": torch.randn(3)}))
        batch = cls({"x": torch.randn(3)})
        with compiled_calls(fast):
            assert_close(fast(batch), batch["x"] * 2)
        batch.gain = 5.0
        assert_close(fast(batch), batch["x"] * 5)
        assert cls.__name__ in kiln.explain(fast).follow_reasons[0]
