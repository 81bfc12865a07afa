"""An ordinary training loop runs compiled in both directions, and all that autograd offers works as in eager."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kiln
import models
from support import ignoring, one_warning, run_script, saved

STEPS = 5


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(20, 16, padding_idx=0), nn.LayerNorm(16)
        self.mix, self.head = nn.Linear(16, 48), nn.Linear(16, 20)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.mix(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(F.gelu(x))


def encoder():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(4, 8, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layers(x)[0]


def convolutions():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ConvTranspose2d(8, 4, 2, stride=2), nn.AvgPool2d(2)),
    )


# Each has a maker of its input, for a size.
MODELS = {
    "mlp": (models.mlp, lambda size: torch.randn(size, 4)),
    "batch_norm_and_dropout": (models.Cnn, models.images),
    "convolutions": (convolutions, lambda size: torch.randn(size, 3, 12, 12)),
    "attention": (Attention, lambda size: torch.randint(20, (3, size))),
    "encoder": (encoder, lambda size: torch.randn(3, size, 16)),
    "lstm": (lambda: Recurrent(nn.LSTM), lambda size: torch.randn(size, 5, 4)),
    "gru": (lambda: Recurrent(nn.GRU), lambda size: torch.randn(size, 5, 4)),
}


def train(model, make_input, sizes=(6,) * STEPS):
    """All that a run leaves behind."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], lr=0.05, momentum=0.9)
    losses = []
    for size in sizes:
        optimizer.zero_grad()
        losses.append((model(make_input(size)) - 1).square().mean())
        losses[-1].backward()
        optimizer.step()
    return losses, dict(model.state_dict()), [one.grad for one in model.parameters()], torch.get_rng_state()


def compiled_and_twin(model, **options):
    twin = copy.deepcopy(model)
    return kiln.compile(model, **options), twin


def assert_alike(use, model=None, passes=STEPS - 1):
    """`use` gives the same of a wrapper as of its twin, call after call, and so many backward passes are compiled."""
    fast, twin = compiled_and_twin(model or models.mlp())
    for step in range(STEPS):
        results = []
        for one in (fast, twin):
            torch.manual_seed(step)
            results.append((use(one, torch.randn(6, 4)), [parameter.grad for parameter in one.parameters()]))
        assert_close(*results)
    assert kiln.explain(fast).compiled_backward_passes >= passes, kiln.explain(fast)


@pytest.mark.parametrize("name", MODELS)
def test_a_loop_ends_as_eagers_does_and_both_passes_are_generated_code(name):
    make, make_input = MODELS[name]
    fast, twin = compiled_and_twin(make())
    assert_close(train(fast, make_input), train(twin, make_input))
    report = kiln.explain(fast)
    assert report.compiled_backward_passes >= STEPS - 1, report
    assert set(report.aten_ops) <= {"aten::bernoulli_"}, report


@pytest.mark.parametrize("name", MODELS)
def test_a_file_trains_compiled_without_its_original(name):
    make, make_input = MODELS[name]
    fast, twin = compiled_and_twin(make())
    state = copy.deepcopy(twin.state_dict())
    train(fast, make_input, [6, 6])
    with one_warning(kiln.SaveWarning, "holds no inference trace"):
        bare = kiln.load(saved(fast))
    bare.load_state_dict(state)
    assert_close(train(bare, make_input), train(twin, make_input))
    assert kiln.explain(bare).compiled_backward_passes >= STEPS - 1


@pytest.mark.parametrize("name", MODELS)
def test_sizes_that_vary_share_a_backward_pass(name):
    make, make_input = MODELS[name]
    fast, twin = compiled_and_twin(make(), strict=True)
    sizes = [7, 12, 5, 9, 4, 11, 6, 10, 3, 8, 13, 14]
    assert_close(train(fast, make_input, sizes), train(twin, make_input, sizes))
    before = kiln.explain(fast)
    assert_close(train(fast, make_input, [17, 2, 19]), train(twin, make_input, [17, 2, 19]))
    after = kiln.explain(fast)
    assert after.compilations == before.compilations, after
    assert after.compiled_backward_passes >= before.compiled_backward_passes + 3, after


def test_gradients_accumulate():
    def use(model, x):
        first, second = model(x), model(x * 2)
        first.square().sum().backward()
        (second.sum() + model(-x).sin().sum()).backward()

    assert_alike(use, passes=3 * STEPS - 2)


def test_a_retained_graph_goes_backward_again_and_a_freed_one_says_so():
    def use(model, x):
        y = model(x)
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            y.sum().backward()

    assert_alike(use, passes=2 * STEPS - 2)


def test_autograd_grad_leaves_the_fields_alone():
    assert_alike(lambda model, x: torch.autograd.grad(model(x.requires_grad_()).tanh().sum(), [x, model[0].bias]))


def test_hooks_on_weights_and_outputs_fire_once_and_their_results_count():
    def use(model, x):
        seen = []
        handles = [
            model[0].weight.register_hook(lambda gradient: gradient * 3),
            model[2].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone())),
        ]
        y = model(x)
        y.register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(-0.1, 0.1))
        y.square().sum().backward()
        for handle in handles:
            handle.remove()
        return seen

    assert_alike(use)


def test_a_weight_that_is_frozen_or_thawed_midway_gets_what_eager_gives():
    def use(model, x):
        for frozen in (model[0], model[2]):
            frozen.requires_grad_(False)
            model(x).square().sum().backward()
            frozen.requires_grad_(True)

    assert_alike(use, passes=2 * STEPS - 2)


def test_a_gradient_penalty_differentiates_twice():
    def use(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        (model(x).sum() + slope.square().sum()).backward()

    assert_alike(use)


class Features(nn.Module):
    """One output leads to the other."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x):
        features = self.body(x).tanh()
        return features, self.head(features)


def test_an_output_that_leads_to_another_shows_its_whole_gradient():
    def use(model, x):
        model(x)[1].square().sum().backward()
        features, logits = model(x)
        features.retain_grad()
        (logits.square().sum() + features.sum()).backward()
        others, logits = model(x)
        return features.grad, torch.autograd.grad(logits.sum(), others)

    assert_alike(use, Features(), passes=1)


def test_an_unused_output_gives_its_weights_no_gradient():
    assert_alike(lambda model, x: model(x)[0].square().sum().backward(), Features(), passes=STEPS - 2)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = models.mlp(), models.mlp()

    def forward(self, x):
        return self.left(x), self.right(x)


def test_outputs_that_were_computed_apart_go_backward_one_after_the_other():
    def use(model, x):
        left, right = model(x)
        left.square().sum().backward()
        with torch.no_grad():
            model.left[2].weight.mul_(0.9)
        right.square().sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            left.square().sum().backward()

    assert_alike(use, Towers(), passes=0)


def test_only_a_weight_that_the_backward_pass_needs_must_stay_as_it_was():
    def use(model, x):
        y = model(x)
        with torch.no_grad():
            model[0].weight.mul_(0.9)
            model[2].bias.add_(1)
        y.square().sum().backward()

    assert_alike(use)
    fast = kiln.compile(models.mlp())
    train(fast, MODELS["mlp"][1])
    y = fast(torch.randn(6, 4))
    fast[2].weight.data = fast[2].weight.data + 1
    with pytest.raises(RuntimeError, match="changed between forward and backward"):
        y.sum().backward()


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.block = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh())
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(self.block, self.first(x), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_or_around_a_wrapper_is_as_eager(reentrant):
    with ignoring(kiln.FallbackWarning):
        assert_alike(lambda model, x: model(x).square().sum().backward(), Checkpointed(reentrant), passes=0)

    def around(model, x):
        checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).square().sum().backward()
        return x.grad

    assert_alike(around, nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh()), passes=reentrant)


class Logging(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.2)), nn.Linear(8, 3)
        self.log = []

    def forward(self, x):
        hidden = self.first(x)
        self.log.append(hidden.abs().mean().item())
        return self.rest(hidden).tanh() / len(self.log)


def test_a_forward_that_logs_is_followed_and_trains_compiled():
    fast, twin = compiled_and_twin(Logging())
    sizes = [6] * 12
    assert_close(train(fast, MODELS["mlp"][1], sizes), train(twin, MODELS["mlp"][1], sizes))
    assert_close(fast.log, twin.log, rtol=1e-5, atol=1e-6)
    report = kiln.explain(fast)
    assert min(report.followed_calls, report.compiled_backward_passes) > 0, report


def test_a_wrapper_pickled_between_forward_and_backward_resumes_elsewhere_to_the_same_losses(tmp_path):
    fast = kiln.compile(models.Cnn())
    train(fast, models.images)
    pending = fast(models.images(6))
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(fast))
    pending.sum().backward()
    script = """
        import pickle, torch, kiln, models
        from test_training import STEPS, train

        fast = pickle.load(open("model.pkl", "rb"))
        torch.save(train(fast, models.images), "result.pt")
        assert kiln.explain(fast).compiled_backward_passes >= STEPS - 1
    """
    run_script(script, cwd=tmp_path)
    assert_close(torch.load(tmp_path / "result.pt"), train(fast, models.images))


class Packed(Recurrent):
    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
        return nn.utils.rnn.pad_packed_sequence(self.layers(packed)[0], batch_first=True)[0].sum()


class Aligned(Features):
    def forward(self, x, lengths):
        scores = super().forward(x)[1].log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(scores, torch.ones(3, 1, dtype=torch.long), lengths, torch.ones_like(lengths))


@pytest.mark.parametrize("make", [lambda: Packed(nn.LSTM), lambda: Packed(nn.GRU), Aligned])
@pytest.mark.parametrize("whole_step", [False, True])
def test_lengths_that_an_op_reads_for_itself_are_not_taken_for_constants(make, whole_step):
    model = make()
    twin = copy.deepcopy(model)

    def step_of(forward):
        return lambda x, lengths: forward(x, lengths).backward()

    step = kiln.compile(step_of(model)) if whole_step else step_of(kiln.compile(model))
    with ignoring(kiln.FallbackWarning):
        for lengths in [[5, 3, 1]] * 4 + [[5, 2, 2]] * 2:
            x = torch.randn(3, 5, 4)
            step(x, torch.tensor(lengths))
            step_of(twin)(x, torch.tensor(lengths))
            assert_close([one.grad for one in model.parameters()], [one.grad for one in twin.parameters()])
