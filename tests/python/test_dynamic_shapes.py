"""One trace, and a few plans, for ranges of sizes."""

import collections
import copy
import dataclasses
import json
import pickle
import random

import pytest
import torch
from torch import nn
from torch.export import Dim, ShapesCollection
from torch.testing import assert_close

import kiln
import models
from support import compiled_calls, one_warning, saved

pytestmark = pytest.mark.usefixtures("no_grad")

BATCH = Dim("batch", min=1, max=64)
LENGTH = Dim("length", min=1, max=40)
SHIFT = torch.ones(4)


def with_dynamic_batch(target, *example, **options):
    shapes = tuple({0: BATCH} for _ in example)
    return kiln.compile(target, example_inputs=example, dynamic_shapes=shapes, **options)


def rows(*counts, width=4):
    return [(torch.randn(count, width),) for count in counts]


def assert_serves(fast, eager, calls, plans):
    """Both the wrapper and its file run these calls compiled, from so many plans."""
    for wrapper in (fast, kiln.load(saved(fast))):
        for call in calls:
            with compiled_calls(wrapper):
                assert_close(wrapper(*call), eager(*call))
        assert plans is None or kiln.explain(wrapper).compilations == plans


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50, 16), nn.Embedding(40, 16)
        self.qkv, self.norm = nn.Linear(16, 48), nn.LayerNorm(16)

    def forward(self, ids, mask):
        batch, length = ids.shape
        x = self.tokens(ids) + self.positions(torch.arange(length))
        q, k, v = self.qkv(x).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None, :])
        return self.norm(x + mixed.transpose(1, 2).reshape(batch, length, 16)).sum(1) / length


def sentences(batch, length):
    return torch.randint(50, (batch, length)), torch.arange(length) < torch.randint(1, length + 1, (batch, 1))


def test_one_plan_serves_every_batch_size():
    model = models.mlp().eval()
    fast = with_dynamic_batch(model, torch.randn(3, 4))
    assert kiln.explain(fast).signatures == ["(input: float32[batch, 4]) in eval mode, for batch from 1 to 64"]
    assert_serves(fast, model, rows(5, 2, 3, 64, 17), plans=1)
    assert kiln.explain(fast).traces == 1


def test_an_example_of_one_short_sentence_serves_every_batch_and_length():
    model, both = Attention().eval(), {0: BATCH, 1: LENGTH}
    fast = kiln.compile(model, example_inputs=sentences(1, 1), dynamic_shapes={"ids": both, "mask": both})
    sizes = [(3, 7), (1, 9), (5, 1), (1, 1), (2, 2), (64, 40), (1, 33), (9, 17), (2, 1)]
    assert_serves(fast, model, [sentences(*size) for size in sizes], plans=4)


def causal_by_vmap(x):
    """As transformers builds a decoder's mask."""
    positions = torch.arange(x.shape[0])
    seen = torch.vmap(torch.vmap(lambda query, key: key <= query, (None, 0)), (0, None))(positions, positions)
    return (x @ x.T).masked_fill(~seen, 0)


def without_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return (x @ x.T).cos()


@pytest.mark.parametrize("function", [causal_by_vmap, without_autocast])
def test_vmap_and_autocast_do_not_fix_the_sizes(function):
    assert_serves(with_dynamic_batch(function, torch.randn(3, 4)), function, rows(5, 2, 17), plans=1)


def test_images_of_any_size_keep_their_memory_format():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), nn.Upsample(scale_factor=1.5)).eval()
    images = [torch.randn(size).to(memory_format=torch.channels_last) for size in [(2, 3, 9, 8), (3, 3, 12, 21)]]
    fast = kiln.compile(model, example_inputs=images[0], dynamic_shapes=[(Dim.AUTO, Dim.STATIC, Dim.DYNAMIC, Dim.AUTO)])
    assert_serves(fast, model, [(image,) for image in images], plans=None)
    assert fast(images[1]).stride() == model(images[1]).stride()


@pytest.mark.parametrize(
    ("size", "words"),
    [
        ((65, 4), "dimension 0 of input input .batch. is outside the declared range, batch from 1 to 64"),
        ((0, 4), "batch from 1 to 64"),
        ((3, 5), "dimension 1 of input input must be 4"),
    ],
)
def test_a_file_names_the_dimension_that_does_not_fit(size, words):
    bare = kiln.load(saved(with_dynamic_batch(models.mlp().eval(), torch.randn(3, 4))))
    with pytest.raises(kiln.InputMismatch, match=words):
        bare(torch.randn(size))


def test_the_original_runs_outside_the_range():
    model = models.mlp().eval()
    fast = with_dynamic_batch(model, torch.randn(3, 4))
    with one_warning(kiln.FallbackWarning, "dimension 0", "batch from 1 to 64"):
        for (x,) in rows(65, 70):
            assert_close(fast(x), model(x))
    assert (kiln.explain(fast).fallback_calls, kiln.explain(fast).compilations) == (2, 0)


def test_derived_and_shared_dimensions_are_checked():
    def pairs(x, y):
        return x[1:].view(-1, 2).sum(1) * y

    half = Dim("half", max=20)
    fast = kiln.compile(
        pairs, example_inputs=(torch.randn(3), torch.randn(1)), dynamic_shapes=({0: 2 * half + 1}, {0: half})
    )
    assert_serves(fast, pairs, [(torch.randn(2 * count + 1), torch.randn(count)) for count in (4, 20, 1, 7)], plans=2)
    with pytest.raises(kiln.InputMismatch, match="dimension 0 of input y must be half"):
        kiln.load(saved(fast))(torch.randn(9), torch.randn(5))


def test_a_branch_on_a_size_holds_only_on_its_own_side():
    def parity(x):
        return x.sin() if x.shape[0] % 2 == 0 else x.cos()

    fast = kiln.compile(parity, example_inputs=torch.randn(4, 4), dynamic_shapes=({0: Dim.AUTO},))
    assert_serves(fast, parity, rows(6, 2, 100), plans=1)
    (odd,) = rows(5)[0]
    with pytest.raises(kiln.InputMismatch, match="holds only where x_0%2 == 0"):
        kiln.load(saved(fast))(odd)
    assert_close(fast(odd), odd.cos())
    with pytest.raises(kiln.NotTraceable, match="batch"):
        with_dynamic_batch(parity, torch.randn(4, 4))


def test_a_special_case_for_one_row_is_kept():
    def centred(x):
        return x - x.mean(0) if x.shape[0] > 1 else x * 2

    assert_serves(with_dynamic_batch(centred, torch.randn(3, 4)), centred, rows(4, 1, 9), plans=2)


def test_floats_that_depend_on_a_size_follow_it():
    def scaled(x):
        return x * x.shape[0] ** -0.5 + 1.0 / x.shape[0]

    assert_serves(with_dynamic_batch(scaled, torch.randn(3, 4)), scaled, rows(4, 1, 9), plans=None)


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    extra: dict


Scores = collections.namedtuple("Scores", ["best", "rest"])


def score(batch, *, scale, weights):
    return Scores((batch.values * scale + batch.extra["bias"]).max(1), {"weighted": batch.values @ weights, "no": None})


@pytest.mark.parametrize("as_collection", [False, True])
def test_keywords_and_containers_pass_in_and_out(as_collection):
    def arguments(count):
        batch = Batch(torch.randn(count, 4), {"bias": torch.randn(count, 1)})
        return {"weights": torch.randn(4), "scale": 2, "batch": batch}

    example = arguments(1)
    shapes = {"batch": [{0: BATCH}, {"bias": (BATCH, None)}]}
    if as_collection:
        shapes = ShapesCollection()
        shapes[example["batch"].values] = shapes[example["batch"].extra["bias"]] = {0: BATCH}
    fast = kiln.compile(score, example_inputs=example, dynamic_shapes=shapes)
    for call in map(arguments, (3, 8)):
        with compiled_calls(fast):
            result = fast(**call)
        assert type(result) is Scores
        assert_close(result, score(**call))


def test_weights_stay_live_and_shared_also_behind_a_closure():
    model = models.Cnn().eval()
    for target in (model, lambda images: model(images) + model.head.bias.data):
        fast = with_dynamic_batch(target, models.images())
        fast(models.images(3))
        model.head.bias.add_(1)
        model.head.weight.data = torch.randn(5, 4)
        images = models.images(3)
        with compiled_calls(fast):
            assert_close(fast(images), target(images))
        assert kiln.explain(fast).compilations == 1


def test_declaring_has_no_effect_and_each_call_has_one():
    counter = models.Counter().eval()
    fast = with_dynamic_batch(counter, torch.randn(1, 4))
    assert counter.count == 0
    for count, (x,) in enumerate(rows(3, 3, 5, 1, 6), start=1):
        assert_close(fast(x), x * count)


def test_random_draws_are_eagers():
    def noisy(x):
        return x + torch.rand_like(x)

    fast, calls = with_dynamic_batch(noisy, torch.randn(2, 4)), rows(3, 3, 7)
    torch.manual_seed(1)
    actual = [fast(*call) for call in calls]
    torch.manual_seed(1)
    assert_close(actual, [noisy(*call) for call in calls])
    assert kiln.explain(fast).traces == 1


def test_other_strides_need_no_more_plans():
    def mix(x, y):
        return (x * y.exp()).view(-1)

    fast = with_dynamic_batch(mix, torch.randn(3, 4), torch.randn(3, 4))
    calls = [(torch.randn(4, count).t(), torch.randn(count, 8)[:, ::2]) for count in (5, 6)]
    assert_serves(fast, lambda x, y: mix(x.contiguous(), y), [(*rows(7)[0], *rows(7)[0]), *calls], plans=1)


def test_one_tensor_passed_twice_is_served_where_the_model_does_not_ask_about_it():
    fast = with_dynamic_batch(torch.sub, *2 * rows(3)[0])
    assert_serves(fast, torch.sub, [2 * rows(7)[0], (*rows(5)[0], *rows(5)[0]), 2 * rows(9)[0]], plans=None)
    assert kiln.explain(fast).compilations == 2


def test_a_model_that_asks_whether_two_arguments_are_one_tensor_gets_its_answer():
    def attend(query, key):
        return query * 2 if query is key else query + key + 1

    fast, (a, b) = with_dynamic_batch(attend, torch.randn(3, 4), torch.randn(3, 4)), torch.randn(2, 5, 4)
    for call in ((a, b), (a, a), (b, b), (b, a)):
        with compiled_calls(fast):
            assert_close(fast(*call), attend(*call))
    with pytest.raises(kiln.NotTraceable, match="one tensor twice"):
        with_dynamic_batch(attend, a, a)


def test_a_view_without_a_rule_follows_an_offset_that_depends_on_a_size():
    table = torch.randn(65, 4, 4)

    def lookup(x):
        return x + table[x.shape[0]].diagonal()

    assert_serves(with_dynamic_batch(lookup, torch.randn(3, 4)), lookup, rows(3, 5, 3), plans=2)


@pytest.mark.parametrize("make_dense", [torch.Tensor.contiguous, torch.Tensor.flatten])
@pytest.mark.parametrize("widths", [(8, 12, 8, 13), (12, 8, 13, 8)])
def test_a_slice_is_copied_at_just_the_sizes_at_which_eager_copies_it(make_dense, widths):
    def bump(x):
        return make_dense(x[:, :8]).add_(1).sum() + x.sum()

    fast = kiln.compile(bump, example_inputs=torch.randn(3, 10), dynamic_shapes=({1: Dim.AUTO},))
    for width in widths:
        x = torch.randn(3, width)
        twin = x.clone()
        assert_close((fast(x), x), (bump(twin), twin))
    # The call that first meets the view writes to its argument, and so gives the recorded results.
    assert (kiln.explain(fast).compiled_calls, kiln.explain(fast).fallback_calls) == (3, 0)


def test_a_write_that_one_row_skips_is_skipped():
    total = torch.zeros(())

    def tally(x):
        if x.shape[0] > 1:
            total.add_(1)
        return x * 2

    fast = with_dynamic_batch(tally, torch.randn(3, 4))
    for (x,) in rows(1, 1, 4, 5, 1):
        assert_close(fast(x), x * 2)
    assert (total, kiln.explain(fast).fallback_calls) == (2, 0)


def test_a_special_case_for_one_long_row_is_kept_though_the_example_is_zeros():
    def scaled(x):
        return x * 3 if x.shape[0] == 1 and x.shape[1] > 8 else x * 2

    fast = kiln.compile(scaled, example_inputs=torch.zeros(2, 4), dynamic_shapes=({0: BATCH, 1: LENGTH},))
    for x in (torch.randn(1, 4), torch.randn(1, 16), torch.randn(3, 16)):
        with compiled_calls(fast):
            assert_close(fast(x), scaled(x))


def test_dividing_integers_by_a_size_that_comes_to_zero_raises_eagers_error():
    fast = with_dynamic_batch(lambda ids: ids // (ids.shape[0] - 4), torch.arange(6))
    with compiled_calls(fast):
        assert_close(fast(torch.arange(7)), torch.arange(7) // 3)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(torch.arange(4))


def test_another_float_leaves_the_ranges_of_the_declared_one():
    fast = kiln.compile(torch.mul, example_inputs=(torch.randn(3, 4), 0.7), dynamic_shapes=({0: BATCH}, None))
    for count, scale in [(3, 0.7), (3, 0.8), (5, 0.7), (6, 0.7)]:
        x = torch.randn(count, 4)
        with compiled_calls(fast):
            assert_close(fast(x, scale), x * scale)
    assert kiln.explain(fast).compilations == 2


def test_a_custom_op_needs_no_plan_for_each_size():
    @torch.library.custom_op("kiln_tests::stack_twice", mutates_args=())
    def stack_twice(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, x])

    stack_twice.register_fake(lambda x: torch.cat([x, x]))
    fast = with_dynamic_batch(lambda x: stack_twice(x.exp()) + 1, torch.randn(3, 4))
    for (x,) in rows(3, 5, 9):
        with compiled_calls(fast):
            assert_close(fast(x), torch.cat([x, x]).exp() + 1)
    assert kiln.explain(fast).compilations == 1


def test_a_file_whose_sizes_are_right_at_the_first_call_alone_gives_no_wrong_result():
    def spread(x):
        return x.exp().t() + 1

    contents = torch.load(saved(with_dynamic_batch(spread, torch.randn(3, 4))))
    program = json.loads(contents["program"])
    for sizes in program["traces"][0]["sizes"][1:]:
        sizes[sizes.index({"symbol": 0})] = {"min": [{"symbol": 0}, 3]}
    bare = kiln.load(saved(contents | {"program": json.dumps(program)}, torch.save))
    for (x,) in rows(3, 9, 2, 40):
        with compiled_calls(bare):
            assert_close(bare(x), spread(x))


def test_a_file_serves_and_warms_up_only_the_sizes_that_it_lists_as_confirmed():
    fast = kiln.compile(torch.sin, example_inputs=torch.randn(3, 4), dynamic_shapes=({0: BATCH, 1: LENGTH},))
    contents = torch.load(saved(fast))
    program = json.loads(contents["program"])
    confirmed = [[1, 7], [2, 9], [5, 6]]
    program["traces"][0]["confirmed"] = confirmed
    bare = kiln.load(saved(contents | {"program": json.dumps(program)}, torch.save))
    assert "for 3 confirmed sizes with batch from 1 to 5, length from 6 to 9" in kiln.explain(bare).signatures[0]
    kiln.warm_up(bare)
    assert kiln.explain(bare).compilations == 2
    for x in map(torch.randn, confirmed):
        with compiled_calls(bare):
            assert_close(bare(x), x.sin())
    assert kiln.explain(bare).compilations == 2
    with pytest.raises(kiln.InputMismatch, match=r"not confirmed for batch = 2 and length = 6.*any_size=True"):
        bare(torch.randn(2, 6))
    assert torch.load(saved(bare))["kiln_format"] == 2


def test_a_file_that_needs_a_plan_for_each_size_stops_compiling_sizes_that_do_not_come_again():
    def scaled(x):
        return x * x.shape[0] ** -0.5

    bare = kiln.load(saved(kiln.compile(scaled, example_inputs=torch.randn(3, 4), dynamic_shapes=({0: Dim.AUTO},))))
    with one_warning(kiln.FallbackWarning, "keep changing"):
        for (x,) in rows(*range(2, 2000)):
            assert_close(bare(x), scaled(x))
    assert 1 < kiln.explain(bare).compilations < 1000


def test_a_strided_argument_that_is_written_to_is_not_copied():
    fast = with_dynamic_batch(lambda x: x.mul_(2).sum(), torch.randn(3, 4))
    for x in (torch.ones(5, 4), torch.ones(4, 5).t(), torch.ones(4, 5).t(), torch.ones(6, 4)):
        assert fast(x) == 2 * x.numel()
        assert_close(x, torch.full_like(x, 2))


def test_a_change_of_state_or_mode_is_noticed_and_a_reset_declares_again():
    model = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1), nn.Dropout(1.0)).eval()
    fast = with_dynamic_batch(model, torch.randn(3, 4))
    (x,) = rows(5)[0]
    fast(x)
    assert not fast.train()(x).any()
    fast.eval()[1].negative_slope = 0.5
    with one_warning(kiln.FallbackWarning, "has changed", "kiln.reset"):
        assert_close(fast(x), model(x))
    kiln.reset(fast)
    before = kiln.explain(fast).traces
    assert_serves(fast, model, rows(6, 7), plans=None)
    assert kiln.explain(fast).traces == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast))])
def test_a_copy_with_its_original_keeps_the_ranges(duplicate):
    twin = duplicate(with_dynamic_batch(models.mlp().eval(), torch.randn(3, 4)))
    twin[0].weight.mul_(2)
    assert_serves(twin, kiln.original(twin), rows(5, 8, 13), plans=1)
    assert kiln.explain(twin).traces == 0


def shifted(x):
    return x + SHIFT


def test_a_restored_original_reads_its_global_and_not_the_files_copy():
    twin = pickle.loads(pickle.dumps(with_dynamic_batch(shifted, torch.randn(3, 4))))
    (x,) = rows(5)[0]
    twin(x)
    SHIFT.add_(1)
    assert_close(twin(x), shifted(x))


@pytest.mark.parametrize("loaded", [False, True])
def test_gradients_are_eagers(loaded):
    model = models.mlp().eval()
    fast = with_dynamic_batch(model, torch.randn(3, 4))
    fast = kiln.load(saved(fast)) if loaded else fast
    with torch.enable_grad():
        for (x,) in rows(5, 9):
            x.requires_grad_()
            with compiled_calls(fast):
                loss = fast(x).square().sum()
            expected = torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])
            assert_close(torch.autograd.grad(loss, [x, *fast.parameters()]), expected)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x * random.random(), "random"),
        (lambda x: x[x > 0], "depends on the values in a tensor"),
        (lambda x: x if x.sum() > 0 else -x, "torch.export refuses it"),
        (lambda x: x / len(x), r"write x.shape\[0\]"),
        (lambda x: (x, x.shape[0]), "returns a number"),
        (lambda x: x - 1 if type(x) is torch.Tensor else x + 1, "output 0 differs"),
    ],
)
def test_what_no_one_trace_can_do_is_refused_with_the_reason(function, words):
    with pytest.raises(kiln.NotTraceable, match=words):
        with_dynamic_batch(function, torch.randn(3, 4))


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"y": {0: BATCH}}, r"which has the entries \['input'\]"),
        ({"input": {2: BATCH}}, "a tensor of 2 dimensions"),
        ({"input": {0: "batch"}}, "Give a torch.export.Dim"),
        ({"input": {0: Dim("few", min=4)}}, "does not fit"),
        ({"input": (BATCH, BATCH)}, "3 in input for batch, 4 in input for batch"),
    ],
)
def test_a_declaration_that_does_not_fit_the_example_is_refused(shapes, words):
    with pytest.raises(ValueError, match=words):
        kiln.compile(models.mlp(), example_inputs=torch.randn(3, 4), dynamic_shapes=shapes)
    with pytest.raises(kiln.Error, match="needs example_inputs"):
        kiln.compile(models.mlp(), dynamic_shapes=shapes)


@pytest.mark.parametrize("finish", [lambda y: y, torch.tanh], ids=["short epilogue", "long epilogue"])
@pytest.mark.parametrize("transposed", [False, True])
@torch.no_grad()
def test_a_product_is_added_to_each_row_of_an_argument_once_at_every_size(finish, transposed):
    class Accumulate(nn.Linear):
        def forward(self, x, total):
            (total.t() if transposed else total).add_(finish(super().forward(x)))

    def arguments(rows):
        return torch.randn(rows, 48), torch.randn((48, rows) if transposed else (rows, 48))

    model, rows = Accumulate(48, 48, bias=False).eval(), Dim("rows", min=3, max=200)
    fast = kiln.compile(model, example_inputs=arguments(20), dynamic_shapes=({0: rows}, {int(transposed): rows}))
    for count in range(3, 70):
        fast(*arguments(count))  # A call that writes, and for which a plan is made, is served by its recorded run.
        x, total = arguments(count)
        expected = total.clone()
        model(x, expected)
        with compiled_calls(fast):
            fast(x, total)
        assert_close(total, expected)
