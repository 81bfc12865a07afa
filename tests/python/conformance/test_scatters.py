"""Ops that write at indices, bags of embeddings and running sums, as generated code."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_only_generated_code_ran, assert_same_outcome, observe, reference_for
from torch import nn
from torch.export import Dim

import kiln

pytestmark = pytest.mark.usefixtures("no_grad")

REDUCTIONS = ["sum", "prod", "mean", "amax", "amin"]


def assert_as_eager(fast, function, arguments):
    want = observe(function, arguments)
    assert_same_outcome(observe(fast, arguments), want, reference_for(function, arguments))
    return want


def assert_generated_as_eager(function, make_arguments):
    fast = kiln.compile(function, strict=True)
    for _ in range(3):
        assert assert_as_eager(fast, function, make_arguments()).error is None
    assert kiln.explain(fast).compiled_calls >= 2
    assert_only_generated_code_ran(fast)
    return fast


def graph(nodes=11, edges=50, width=19):
    """Most nodes are named several times, and the last never."""
    return torch.randn(nodes, width), torch.randint(nodes - 1, (edges,)), torch.randn(edges, width)


def by_row(index, values):
    return index[:, None].expand_as(values)


def writes_of_rows(x, index, values):
    return (
        x.index_add(0, index, values.relu(), alpha=0.5),
        x.T.index_add(1, index.int(), values.T),
        x.index_copy(0, index, values),
        x.index_fill(0, index - 5, 2.5),
        x.index_put((index - 5,), values[0]),
        x.index_put((index,), x[index.flip(0)].tanh(), accumulate=True),
        x.scatter_add(0, by_row(index, values), values * values.sum(1, keepdim=True)),
        x[:, 0].index_add(0, index, values[:, 1].exp()),
    )


def writes_of_elements(x, index, values):
    each = (index[:, None] + torch.arange(7)) % 10
    return (
        x.scatter(0, each, values),
        x.scatter(1, each[:9], -1),
        x.scatter_add(1, each[:11].T.T, values),
        x.index_put((index[:, None], each), values[:, :7], accumulate=True),
        x.expand(3, -1, -1).index_put((index[:5] % 3, each[:5, 0]), values[:5]),
    )


def writes_in_place(x, index, values):
    y = x * 2
    y[1:, ::2].index_add_(0, index, values[:, ::2])
    x.T[3:].index_copy_(1, index[:2], values[:2, 3:].T)
    x[index[:3], 1:4] = y[0, :3]
    x[:, index[4:6]] += 1
    values.scatter_reduce_(0, by_row(index[:11], y), y, "amax", include_self=False)
    return y, x.sum(0)


@pytest.mark.parametrize("function", [writes_of_rows, writes_of_elements, writes_in_place])
def test_writes_at_indices_that_repeat_are_as_eagers(cpu, function):
    assert_generated_as_eager(function, graph)


@pytest.mark.parametrize("include_self", [True, False])
def test_each_reduction_treats_nan_and_untouched_elements_as_eager_does(include_self):
    def reductions(x, index, values):
        rows = by_row(index, values)
        return [
            start.scatter_reduce(0, places, values, name, include_self=include_self)
            for name in REDUCTIONS
            for start, places in [(x, rows), (torch.zeros_like(x), rows[:, :5] * 1)]
        ]

    def arguments():
        x, index, values = graph()
        x[2, ::3], values[7, ::2], values[9, 1::2] = math.nan, math.nan, -math.inf
        return x, index, values

    assert_generated_as_eager(reductions, arguments)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8, torch.bool, torch.float64], ids=str)
def test_other_dtypes_are_scattered_and_summed(dtype):
    def function(x, index, values):
        rows = by_row(index, values)
        reduced = [x.scatter_reduce(0, rows, values, name, include_self=False) for name in ("sum", "amax", "amin")]
        return *reduced, x.index_add(0, index, values), values.cumsum(0)

    def arguments():
        x, index, values = graph()
        return (x * 3).long().to(dtype), index, (values * 3).long().to(dtype)

    assert_generated_as_eager(function, arguments)


def test_running_sums_and_products_follow_any_dimension(cpu):
    def function(x):
        return x.cumsum(0), x.exp().cumsum(1), x.cumsum(2), x.mT.cumprod(1), x[:, 1:].flatten().cumsum(0), x.cumsum_(1)

    assert_generated_as_eager(function, lambda: (torch.randn(3, 5, 37),))


def test_a_long_running_sum_does_not_drift():
    x = torch.full((1 << 22,), 0.1)
    fast = kiln.compile(lambda x: x.cumsum(0), example_inputs=(torch.zeros_like(x),))
    assert torch.equal(fast(x), x.double().cumsum(0).float())
    assert_only_generated_code_ran(fast)


def bags(items=40, count=9, rows=30):
    """The first, the last and some other bag are empty."""
    inner = torch.randint(items + 1, (count - 4,))
    offsets = torch.cat([torch.tensor([0, 0, items]), inner, inner[:1]]).sort().values
    return torch.randint(rows, (items,)), offsets, torch.randn(items)


@pytest.mark.parametrize("width", [1, 19, 150])
def test_bags_of_embeddings_are_as_eagers_in_each_mode(cpu, width):
    def function(table, indices, offsets, weights):
        closed = F.pad(offsets, (0, 1), value=len(indices)).int()
        return (
            *[F.embedding_bag(indices, table, offsets, mode=mode) for mode in ("sum", "mean", "max")],
            *[F.embedding_bag(indices % 3, table, offsets, mode=mode, padding_idx=1) for mode in ("mean", "max")],
            F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights, padding_idx=-28),
            F.embedding_bag(indices.int(), table, closed, include_last_offset=True).relu().sum(1),
            F.embedding_bag(indices.view(8, 5), table),
        )

    def arguments():
        table = torch.randn(30, width)
        table[2, ::2] = math.nan
        return table, *bags()

    assert_generated_as_eager(function, arguments)


def test_a_bags_further_results_are_left_to_aten_where_they_are_used():
    def function(table, indices, offsets):
        return torch.embedding_bag(table, indices, offsets, mode=2)[::3]

    fast = kiln.compile(function, strict=True)
    for _ in range(2):
        assert_as_eager(fast, function, (torch.randn(30, 4), *bags()[:2]))
    assert set(kiln.explain(fast).aten_ops) == {"aten::embedding_bag"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index, values: x.index_add_(0, index, values),
        lambda x, index, values: x.index_copy(0, index, values),
        lambda x, index, values: x.index_fill_(0, index, 1),
        lambda x, index, values: x.index_put_((index,), values, accumulate=True),
        lambda x, index, values: x.scatter_(0, by_row(index, values), values),
        lambda x, index, values: x.scatter_reduce(0, by_row(index, values), values, "mean"),
        lambda x, index, values: F.embedding_bag(index, x, torch.tensor([0, 2]), mode="sum"),
    ],
    ids=["index_add", "index_copy", "index_fill", "index_put", "scatter", "scatter_reduce", "embedding_bag"],
)
def test_an_index_that_eager_rejects_raises_its_error(function):
    fast = assert_generated_as_eager(function, lambda: graph(edges=4))
    for wrong in (11, -12, 1 << 40):
        x, index, values = graph(edges=4)
        index[3] = wrong
        assert assert_as_eager(fast, function, (x, index, values)).error is not None


@pytest.mark.parametrize("offsets", [[1, 2, 3], [0, 2, 41]])
def test_offsets_that_eager_rejects_raise_its_error(offsets):
    layer = nn.EmbeddingBag(30, 4)
    fast = assert_generated_as_eager(layer, lambda: (bags()[0], torch.tensor([0, 7, 9])))
    assert assert_as_eager(fast, layer, (bags()[0], torch.tensor(offsets))).error is not None


def test_threads_share_a_large_scatter_without_changing_a_bit():
    def function(x, index, values):
        return x.index_add(0, index, values), x.index_copy(0, index, values)

    arguments = graph(nodes=101, edges=40_000, width=64)
    in_order = torch.from_numpy(arguments[0].numpy().copy()), arguments[0].clone()
    for place, row in zip(arguments[1].tolist(), arguments[2], strict=True):
        in_order[0][place] += row
        in_order[1][place] = row
    for threads in (1, 2, 0):
        fast = kiln.compile(function, example_inputs=graph(nodes=101, edges=40_000, width=64), threads=threads)
        assert all(map(torch.equal, fast(*arguments), in_order))
        assert_only_generated_code_ran(fast)


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(19, 19)

    def forward(self, x, edges):
        source, target = edges
        degree = x.new_zeros(x.shape[0]).index_add_(0, target, x.new_ones(target.shape[0]))
        x = torch.zeros_like(x).index_add_(0, target, self.linear(x)[source]) / degree.clamp(min=1)[:, None]
        messages = (x[source] - x[target]).relu()
        rows = by_row(target, messages)
        pooled = [x.scatter_reduce(0, rows, messages, name, include_self=False) for name in ("mean", "amax")]
        return *pooled, degree.cumsum(0), x.cumsum(0), x.index_put((source,), messages, accumulate=True)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(30, 19, mode=mode, padding_idx=3) for mode in ("sum", "mean", "max")
        )
        self.large = nn.EmbeddingBag(40_000, 19, mode="sum", include_last_offset=True)
        self.head = nn.Linear(76, 2)

    def forward(self, indices, offsets):
        large = self.large(indices * 1000, torch.cat([offsets, offsets[:1] + indices.shape[0]]))
        return self.head(torch.cat([large, *(table(indices, offsets) for table in self.tables)], 1))


def assert_one_plan_serves(model, calls, dynamic_shapes):
    fast = kiln.compile(model.eval(), example_inputs=calls[0], dynamic_shapes=dynamic_shapes, strict=True)
    for arguments in calls:
        assert assert_as_eager(fast, model, arguments).error is None
    report = kiln.explain(fast)
    assert (report.compilations, report.compiled_calls) == (1, len(calls)), report
    assert_only_generated_code_ran(fast)


def test_one_plan_serves_graphs_of_every_size(cpu):
    sizes = [(9, 31), (2, 2), (40, 3), (3, 200), (17, 17), (100, 60_000)]
    calls = [(torch.randn(nodes, 19), torch.randint(nodes, (2, edges))) for nodes, edges in sizes]
    assert_one_plan_serves(MessagePassing(), calls, ({0: Dim.AUTO}, {1: Dim.AUTO}))


def test_one_plan_serves_ragged_batches_of_every_size(cpu):
    calls = [bags(items, count)[:2] for items, count in [(40, 9), (2, 5), (17, 17), (300, 33), (5, 64)]]
    assert_one_plan_serves(Recommender(), calls, ({0: Dim.AUTO}, {0: Dim.AUTO}))
