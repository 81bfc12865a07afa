"""Python that does more than compute runs as it is, while plans do the work of its ops."""

import concurrent.futures
import copy
import logging
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
from support import compiled_calls, ignoring, one_warning, saved


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_follows(fast, eager, make_arguments=lambda: (torch.randn(3, 8),), calls=8):
    """Both are called on new values until every segment has a plan, and then once more, which must run one."""
    for call in range(calls):
        arguments = make_arguments()
        before = kiln.explain(fast)
        torch.manual_seed(call)
        result = fast(*arguments)
        torch.manual_seed(call)
        assert_close(result, eager(*arguments))
    after = kiln.explain(fast)
    assert (after.followed_calls, after.fallback_calls) == (before.followed_calls + 1, before.fallback_calls), after


class Around(nn.Module):
    """Two layers, with `middle` between them."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 4)
        self.middle, self.log, self.calls, self.state = middle, [], 0, torch.zeros(3, 8)

    def forward(self, x):
        return self.second(self.middle(self, self.first(x).tanh()).sin())


def logs_a_value(model, h):
    model.log.append(h.mean().item())
    return h


def uses_numpy(model, h):
    return torch.from_numpy(np.clip(h.numpy(), -0.5, 0.5))


def writes_through_numpy(model, h):
    doubled = h * 2
    h.numpy()[0] = 1
    return h + doubled


def counts(model, h):
    model.calls += 1
    return h / model.calls


def keeps_state(model, h):
    model.state = h + model.state / 2
    return model.state


def draws_a_gain(model, h):
    return h * torch.rand(1).item()


@pytest.mark.parametrize("middle", [logs_a_value, uses_numpy, writes_through_numpy, counts, keeps_state, draws_a_gain])
@pytest.mark.parametrize("as_function", [False, True])
def test_the_ops_on_both_sides_of_an_effect_are_compiled(middle, as_function):
    model = Around(middle).eval()
    twin = copy.deepcopy(model)
    fast = kiln.compile((lambda x: model(x)) if as_function else model)
    assert_follows(fast, twin)
    assert_close(*((torch.tensor(one.log), one.calls, one.state) for one in (model, twin)))
    report = kiln.explain(fast)
    assert {"aten::linear", "aten::tanh", "aten::sin"} <= report.jit_ops.keys()
    assert report.compilations <= 3
    assert report.follow_reasons[0] in str(report)


def test_a_kept_array_may_change_an_operand_in_the_middle_of_a_call():
    def make():
        gains = torch.ones(8)
        array = gains.numpy()

        def model(x):
            before = (x + 1) * gains
            array[:] += 1
            return (before + x * gains).tanh()

        return model

    assert_follows(kiln.compile(make()), make())


@pytest.mark.parametrize(
    "use",
    [
        lambda h, v: h + v,
        lambda h, v: v - h,
        lambda h, v: h.add(h.cos(), alpha=v),
        lambda h, v: h.clamp(max=v),
        lambda h, v: h.abs() ** v,
        lambda h, v: h.lerp(h.cos(), v),
        lambda h, v: h.masked_fill(h < v, v),
        lambda h, v: nn.functional.leaky_relu(h, v),
        lambda h, v: h.long() * v,
        lambda h, v: h.to(torch.uint8).clamp(0, 9) + v,
        lambda h, v: h.half() * v,
    ],
)
@pytest.mark.parametrize("values", [(2, 3, 1, -4, 0, 7, 5, 9), (0.5, 0.25, -1.5, 2.0, 1e-3, 0.0, 3.5, 0.75)])
def test_a_scalar_that_changes_gives_eagers_values_and_dtypes(use, values):
    def make():
        rest = list(values)
        return lambda x: use(x.abs() * 2, rest.pop()) * 1

    fast, eager = kiln.compile(make()), make()
    for _ in values:
        x = torch.randn(3, 8)
        assert_close(fast(x), eager(x))
    assert kiln.explain(fast).followed_calls > 0


def test_layers_that_run_the_same_ops_keep_their_own_weights():
    layers, log = [nn.Linear(8, 8) for _ in range(3)], []

    def model(x):
        for layer in layers:
            x = layer(x).relu()
            log.append(x.sum().item())
        return x

    fast = kiln.compile(model)
    assert_follows(fast, model)
    compilations = kiln.explain(fast).compilations
    for layer in layers:
        layer.weight.mul_(2)
    assert_follows(fast, model)
    assert kiln.explain(fast).compilations == compilations
    for _ in range(5):
        layers[1].load_state_dict(nn.Linear(8, 8).state_dict(), assign=True)
        assert_follows(fast, model)
    assert kiln.explain(fast).compilations <= compilations + 2


def test_inference_mode_gives_inference_tensors():
    model = Around(keeps_state).eval()
    twin = copy.deepcopy(model)
    with torch.inference_mode():
        assert_follows(kiln.compile(model), twin)
    assert model.state.is_inference()


@pytest.mark.parametrize("write", [print, logging.getLogger("model").warning])
def test_a_model_that_only_logs_is_saved_and_passes_strict(write, capsys, caplog):
    def say_hello(model, h):
        write("hello")
        return h

    model = Around(say_hello).eval()
    fast = kiln.compile(model, strict=True)
    x = torch.randn(3, 8)
    fast(x)
    bare = kiln.load(saved(fast))
    assert_follows(fast, model)
    assert (capsys.readouterr().out + caplog.text).count("hello") == 17
    with compiled_calls(bare):
        assert_close(bare(x), model(x))


def pruned(layer):
    from torch.nn.utils import prune

    return prune.l1_unstructured(layer, "weight", 0.5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("change", [nn.utils.weight_norm, nn.utils.spectral_norm, pruned])
def test_a_weight_that_a_hook_rebuilds_is_compiled_and_saved(change):
    model = nn.Sequential(change(nn.Linear(8, 4)), nn.Tanh()).eval()
    fast = kiln.compile(model)
    assert_follows(fast, model)
    x = torch.randn(3, 8)
    with ignoring(kiln.SaveWarning):
        bare = kiln.load(saved(fast))
    with compiled_calls(bare):
        assert_close(bare(x), model(x))


class Gridded(nn.Module):
    def __init__(self):
        super().__init__()
        self.grid = torch.zeros(0)

    def forward(self, x):
        if self.grid.shape != x.shape[-1:]:
            self.grid = torch.arange(x.shape[-1]).float()
        return (x.sigmoid() + self.grid) * 2


def test_a_grid_that_is_cached_by_size_is_saved_for_each_size():
    fast = kiln.compile(Gridded().eval())
    for size in (4, 6, 4, 6, 6, 6):
        x = torch.randn(2, size)
        assert_close(fast(x), Gridded()(x))
    bare = kiln.load(saved(fast))
    for size in (4, 6):
        x = torch.randn(2, size)
        with compiled_calls(bare):
            assert_close(bare(x), Gridded()(x))


@pytest.mark.parametrize(("middle", "cause"), [(counts, "it changes `calls`"), (uses_numpy, "numpy()")])
def test_the_save_warning_quotes_the_cause_and_the_line(middle, cause):
    fast = kiln.compile(Around(middle).eval())
    for _ in range(3):
        fast(torch.randn(3, 8))
    with one_warning(kiln.SaveWarning, "holds no inference trace", cause, __file__):
        saved(fast)


def test_a_cache_that_holds_an_input_is_saved_only_as_it_is():
    class Anchored(nn.Module):
        first = torch.zeros(0)

        def forward(self, x):
            if self.first.shape != x.shape:
                self.first = x.clone()
            return x - self.first

    fast, twin = kiln.compile(Anchored().eval()), Anchored()
    for size in (4, 6, 4, 6):
        x = torch.randn(size)
        assert_close(fast(x), twin(x))
    bare, x = kiln.load(saved(fast)), torch.randn(6)
    assert_close(bare(x), twin(x))
    with pytest.raises(kiln.InputMismatch):
        bare(torch.randn(4))
    assert_close(fast.first, twin.first)


def test_features_that_hooks_collect_are_compiled_and_saved():
    import timm

    model = timm.create_model("resnet10t", features_only=True, feature_cls="hook", out_indices=(1, 2)).eval()
    fast = kiln.compile(model)
    assert_follows(fast, model, lambda: (torch.randn(1, 3, 16, 16),), calls=5)
    bare, x = kiln.load(saved(fast)), torch.randn(1, 3, 16, 16)
    with compiled_calls(bare):
        assert_close(bare(x), model(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("has_gaps", [False, True])
def test_an_encoder_with_a_padding_mask_is_compiled_and_saved(has_gaps):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(16), mask_check=not has_gaps).eval()

    def assert_compiled(wrapper):
        for lengths in ([6, 2, 4], [3, 0, 5], [1, 1, 1]):
            x, mask = torch.randn(3, 6, 16), torch.arange(6) >= torch.tensor(lengths)[:, None]
            x[mask] = torch.nan
            mask = mask.roll(1, 1) if has_gaps else mask
            with compiled_calls(wrapper):
                assert_close(wrapper(x, src_key_padding_mask=mask), model(x, src_key_padding_mask=mask))
        assert "aten::_transformer_encoder_layer_fwd" in kiln.explain(wrapper).jit_ops

    fast = kiln.compile(model, strict=True)
    assert_compiled(fast)
    with ignoring(kiln.SaveWarning):
        assert_compiled(kiln.load(saved(fast)))


def test_ops_are_computed_before_a_clock_is_read():
    spans = []

    def model(x):
        start = time.perf_counter()
        hidden = x.sin() * 2
        spans.append(time.perf_counter() - start)
        return hidden.cos() + 1

    fast = kiln.compile(model)
    assert_follows(fast, model)
    assert [step.ops for step in kiln.profile(fast, torch.randn(3, 8)).steps] == ["sin+mul", "cos+add"]


@pytest.mark.parametrize("keyframes", ["TTFF", "FFTT", "TFTF", "FT"])
def test_state_that_one_kind_of_call_leaves_for_another_is_not_lost_in_a_file(keyframes):
    class Keyed(nn.Module):
        reference = torch.zeros(2)

        def forward(self, x, is_keyframe):
            if is_keyframe:
                self.reference = x * 10
            return x + self.reference

    fast, twin = kiln.compile(Keyed().eval()), Keyed()
    for letter in keyframes:
        x = torch.randn(2)
        assert_close(fast(x, letter == "T"), twin(x, letter == "T"))
    with ignoring(kiln.SaveWarning):
        bare = kiln.load(saved(fast))
    for letter in "FTFFTTF":
        x = torch.randn(2)
        assert_close(bare(x, letter == "T"), twin(x, letter == "T"))


def test_a_library_that_looks_for_its_backend_on_first_use_is_compiled_and_saved():
    class Backend:
        pass

    class Doubling(Backend):
        factor = 2

    backends = {}

    def model(x):
        if type(x) not in backends:
            [backends[type(x)]] = Backend.__subclasses__()
        return x.sin() * backends[type(x)].factor

    fast, x = kiln.compile(model), torch.randn(3)
    for _ in range(3):
        fast(torch.randn(3))
    with ignoring(kiln.SaveWarning):
        bare = kiln.load(saved(fast))
    with compiled_calls(bare):
        assert_close(bare(x), x.sin() * Doubling.factor)


def test_an_operand_may_be_freed_or_swapped_once_its_op_has_returned():
    class Offloading(nn.Module):
        def run(self, x):
            ordered, weight = x.sort()[0], nn.Parameter(torch.ones(8))
            first, second = ordered * 2, x * weight
            ordered.untyped_storage().resize_(0)
            third = x.cos() * weight
            torch.utils.swap_tensors(weight, nn.Parameter(torch.zeros(8)))
            return first + second + third + weight

    fast = kiln.compile(Offloading())
    for _ in range(5):
        x = torch.randn(3, 8)
        assert_close(fast.run(x), Offloading().run(x))
    assert kiln.explain(fast).followed_calls >= 3


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
        self.critic = nn.Linear(8, 1)

    def act(self, observation):
        choices = torch.distributions.Categorical(logits=self.actor(observation))
        action = choices.sample()
        return action, choices.log_prob(action), self.critic(observation)


def test_a_method_that_calls_children_reaches_compiled_code():
    agent = Agent()
    fast = kiln.compile(agent)
    assert "No call has reached" in str(kiln.explain(fast))
    for call in range(6):
        observation = torch.randn(2, 8)
        torch.manual_seed(call)
        result = fast.act(observation)
        torch.manual_seed(call)
        assert_close(result, agent.act(observation))
    report = kiln.explain(fast)
    assert report.followed_calls >= 4
    assert "aten::linear" in report.jit_ops
    assert "act" in report.follow_reasons[0]
    with torch.enable_grad():
        fast.act(observation)[2].sum().backward()
    assert_close(agent.critic.weight.grad, observation.sum(0, keepdim=True))


def test_an_array_argument_is_followed():
    layer = nn.Linear(8, 4)

    def model(array):
        return layer(torch.as_tensor(array).float()).tanh().numpy()

    assert_follows(kiln.compile(model), model, lambda: (np.random.default_rng().normal(size=(3, 8)),))


def test_eight_threads_call_one_wrapper():
    model = Around(logs_a_value).eval()
    twin = copy.deepcopy(model)
    fast = kiln.compile(model)

    @torch.no_grad()
    def serve(_):
        for _ in range(50):
            x = torch.randn(3, 8)
            assert_close(fast(x), twin(x))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(8)))
    assert_close(torch.tensor(sorted(model.log)), torch.tensor(sorted(twin.log)))
    assert kiln.explain(fast).followed_calls > 300


def test_a_detector_agrees_with_eager():
    from torchvision.models import detection

    size = (64, 80)
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights=None, weights_backbone=None, min_size=size[0], max_size=size[1], rpn_post_nms_top_n_test=8
    ).eval()
    fast = kiln.compile(model)
    for _ in range(5):
        images = [torch.rand(3, *size)]
        assert_close(fast(images), model(images), rtol=1e-4, atol=1e-4)
    assert kiln.explain(fast).followed_calls >= 2
    assert kiln.explain(fast).jit_ops["aten::conv2d"] > 50
