"""Arguments and results, as users have them."""

import collections
import dataclasses
import enum
import pickle
import types
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

import kiln
import models
from kiln._records import TreeKind, join
from support import assert_as_eager, compiled_calls, running_the_original, saved

pytestmark = pytest.mark.usefixtures("no_grad")


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    weight: float = 1.0


@dataclasses.dataclass(frozen=True, slots=True)
class Summary:
    total: torch.Tensor
    label: str


class Reduction(enum.Enum):
    SUM = 1
    MEAN = 2


def affine(x, scale=2.0, shift=None, *, flip=False):
    y = x * scale if shift is None else x * scale + shift
    return y.flip(0) if flip else y


def test_keywords_defaults_scalars_and_none_each_get_their_own_trace():
    fast = kiln.compile(affine)
    x = torch.randn(4)
    for kwargs in (
        {},
        {"scale": 3.0},
        {"scale": 3},
        {"scale": True},
        {"shift": x + 1},
        {"shift": None},
        {"flip": True},
    ):
        assert_as_eager(fast, x, **kwargs)


def test_scalars_that_compare_equal_are_told_apart():
    fast = kiln.compile(lambda x, divisor: x * 0 + torch.ones_like(x) / divisor)
    for divisor in (0.0, -0.0):
        assert_as_eager(fast, torch.randn(3), divisor)
    add = kiln.compile(lambda x, y: x + y)
    for y in (1, 1.0, True):
        assert_as_eager(add, torch.tensor([True, False]), y)


def test_an_argument_may_come_by_position_or_by_keyword_in_any_order():
    fast = kiln.compile(affine)
    x, shift = torch.randn(4), torch.randn(4)
    fast(x, 3.0, shift)
    bare = kiln.load(saved(fast))
    for wrapper in (fast, bare):
        with compiled_calls(wrapper, 2):
            assert_close(wrapper(shift=shift, scale=3.0, x=x), x * 3 + shift)
            assert_close(wrapper(x, 3.0, shift=shift), x * 3 + shift)


def test_a_skipped_parameter_does_not_shift_the_names_of_a_loaded_trace():
    fast = kiln.compile(affine)
    fast(torch.randn(4), shift=torch.randn(4))
    with pytest.raises(kiln.InputMismatch, match="shift"):
        kiln.load(saved(fast))(torch.randn(4), torch.randn(4))


def test_the_order_of_free_keywords_counts():
    fast = kiln.compile(lambda **parts: torch.cat(list(parts.values())))
    a, b = torch.randn(2), torch.randn(2)
    assert_as_eager(fast, a=a, b=b)
    assert_as_eager(fast, b=b, a=a)


def test_nested_containers_go_in_and_come_out():
    def regroup(batch, extras):
        total = batch["image"] + extras[0][1]
        return {"sums": [total, total * 2], 3: (None, 7, 2.5)}, collections.OrderedDict(z=total - 1)

    fast = kiln.compile(regroup)
    assert_as_eager(fast, {"image": torch.randn(3)}, [(1, torch.randn(3))])
    first, second = fast({"image": torch.randn(3)}, [(1, torch.randn(3))])
    assert (type(first["sums"]), type(first[3]), type(second)) == (list, tuple, collections.OrderedDict)


def test_named_tuples_and_dataclasses_keep_their_classes():
    def summarise(pair, batch):
        total = pair.left - pair.right + batch.values * batch.weight
        return Pair(total, -total), Summary(total.sum(), "sum"), total.max(0), types.SimpleNamespace(total=total)

    fast = kiln.compile(summarise)
    for weight in (1.0, 1.0, 4.0, 4.0):
        arguments = Pair(torch.randn(3), torch.randn(3)), Batch(torch.randn(3), weight)
        got, expected = fast(*arguments), summarise(*arguments)
        assert [type(part) for part in got] == [type(part) for part in expected]
        assert_close(
            (got[0], got[1].total, got[2], got[3].total),
            (expected[0], expected[1].total, expected[2], expected[3].total),
        )
        assert got[1].label == "sum"
    assert kiln.explain(fast).traces == 2


def test_two_classes_of_one_name_are_told_apart():
    def make(factor):
        @dataclasses.dataclass
        class Item:
            x: torch.Tensor

            def scaled(self):
                return self.x * factor

        return Item

    fast = kiln.compile(lambda item: item.scaled())
    for factor in (2, 3):
        item = make(factor)(torch.randn(3))
        fast(item)
        with compiled_calls(fast):
            assert_close(fast(item), item.x * factor)


def test_dtypes_devices_sizes_slices_and_enums_are_constants():
    def convert(x, dtype, device, size, part, reduction):
        y = x.to(device, dtype).reshape(size)[part]
        return (y.sum() if reduction is Reduction.SUM else y.mean()), y.dtype, y.device, y.shape, reduction

    fast = kiln.compile(convert)
    for dtype, reduction in ((torch.float64, Reduction.SUM), (torch.float32, Reduction.MEAN)):
        constants = dtype, torch.device("cpu"), torch.Size([3, 2]), slice(1, None), reduction
        fast(torch.randn(6), *constants)
        x = torch.randn(6)
        with compiled_calls(fast):
            got = fast(x, *constants)
        assert_close(got[0], convert(x, *constants)[0])
        assert got[1:] == convert(x, *constants)[1:]
        assert type(got[3]) is torch.Size


def test_writes_into_containers_among_the_arguments_are_repeated():
    def annotate(features, log, batch):
        features["norm"] = features.pop("x").norm()
        log.append(features["norm"] * 2)
        batch.values = batch.values + 1
        return features

    fast = kiln.compile(annotate)
    fast({"x": torch.randn(3), "id": 4}, [], Batch(torch.randn(2)))
    for wrapper in (fast, kiln.load(saved(fast))):
        x, values = torch.randn(3), torch.randn(2)
        features, log, batch = {"x": x, "id": 4}, [], Batch(values)
        with compiled_calls(wrapper):
            assert wrapper(features, log, batch) is features
        assert_close((features, log, batch.values), ({"id": 4, "norm": x.norm()}, [x.norm() * 2], values + 1))


def test_one_list_passed_twice_runs_the_original():
    def extend(first, second, x):
        first.append(x + 1)
        return len(second)

    fast = kiln.compile(extend)
    assert fast([], [], torch.ones(1)) == 0
    shared = []
    with running_the_original(fast, "two places"):
        assert fast(shared, shared, torch.ones(1)) == 1


def test_a_result_whose_class_the_loader_lacks_has_its_fields():
    record = join(TreeKind.RECORD, "absent.module:Output", ["logits", "loss"], [1, 2])
    assert (record.logits, record["loss"], record[0]) == (1, 2, 1)
    assert pickle.loads(pickle.dumps(record)) == record


def test_a_model_output_keeps_its_class_and_its_absent_fields():
    from transformers.modeling_outputs import SequenceClassifierOutput

    fast = kiln.compile(lambda x: SequenceClassifierOutput(logits=x * 2))
    fast(torch.randn(2))
    x = torch.randn(2)
    with compiled_calls(fast):
        output = fast(x)
    assert (type(output), list(output), output.loss) == (SequenceClassifierOutput, ["logits"], None)
    assert_close((output.logits, output[0], output["logits"]), (x * 2,) * 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(3, 3, 8, 8),
        lambda: torch.randn(2, 3, 6, 9),
        lambda: torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last),
        lambda: torch.randn(2, 3, 8, 8).transpose(2, 3),
        lambda: torch.randn(2, 3, 16, 8)[:, :, ::2],
        lambda: torch.randn(1, 3, 8, 8).expand(2, -1, -1, -1),
        lambda: torch.randn(3, 3, 8, 8)[1:],
        lambda: torch.from_numpy(torch.randn(2, 3, 8, 8).numpy()),
    ],
    ids=["batch", "size", "channels_last", "transposed", "stepped", "expanded", "offset", "from_numpy"],
)
def test_an_input_of_another_size_or_layout_is_as_eager(make):
    fast = kiln.compile(models.Cnn().eval())
    fast(models.images())
    assert_as_eager(fast, make())


def test_an_input_of_another_rank_or_dtype_is_as_eager():
    fast = kiln.compile(models.softened)
    for x in (
        torch.randn(4),
        torch.randn(2, 2),
        torch.randn(()),
        torch.randn(4).double(),
        torch.randn(4).bfloat16(),
        torch.arange(4),
    ):
        assert_as_eager(fast, x)
