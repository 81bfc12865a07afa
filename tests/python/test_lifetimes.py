"""Random things happen to a wrapper and to a plain twin of its model, which must go on agreeing.

Copies and loaded models stay alive beside their sources, so that a later edit shows what they wrongly share.
"""

import copy
import dataclasses
import pickle
import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import kiln
from support import compiled_calls, ignoring, saved

STEPS = 25
MOST_PAIRS = 3
# An edit moves a result by about 0.1, and the running statistics add up the rounding of many calls.
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


class Dense(nn.Module):
    """It has a tied weight, a counter, a plain tensor, and a cache that its first call builds in place."""

    shape = (4, 32)

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(32, 32), nn.Dropout(0.25), nn.Linear(32, 32)
        self.second.weight = self.first.weight
        self.head = nn.Linear(32, 8)
        self.register_buffer("calls", torch.zeros(()))
        self.shift, self.gain, self.mask = torch.randn(8), 1.0, None

    def forward(self, x):
        if self.mask is None:
            self.mask = torch.full((1, 8), -9.0).triu_(6)
        self.calls.add_(1)
        hidden = self.second(self.norm(self.first(x).tanh())).tanh()
        return self.head(hidden) * self.gain + self.shift + self.mask + self.calls.cos()


class Convolutional(nn.Module):
    """In eval mode its normalisation is folded into the convolution's packed weight."""

    shape = (2, 8, 6, 6)

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.head = nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Linear(16, 8)
        self.register_buffer("scale", torch.rand(8), persistent=False)
        self.shift, self.gain = torch.randn(8), 1.0

    def forward(self, x):
        return self.head(self.norm(self.first(x)).tanh().mean((2, 3))) * self.scale * self.gain + self.shift


def like(tensor):
    return torch.rand_like(tensor) * 0.4 - 0.2


def any_weight(model):
    return random.choice(list(model.parameters()))


def other_state(model):
    return {name: like(value) if name.endswith(("weight", "bias")) else value.clone() for name, value in state(model)}


def state(model):
    return model.state_dict().items()


def step_with(optimizer, **settings):
    def edit(model):
        for weight in model.parameters():
            weight.grad = like(weight)
        optimizer(model.parameters(), lr=0.05, **settings).step()
        model.zero_grad()

    return edit


def load_by_swapping(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict(other_state(model))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def from_vector(model):
    nn.utils.vector_to_parameters(like(nn.utils.parameters_to_vector(model.parameters())), model.parameters())


def add_parametrization(model):
    """It is never removed, since PyTorch then breaks the module's deep copies too."""
    if not parametrize.is_parametrized(model.head):
        parametrize.register_parametrization(model.head, "bias", nn.Tanh().train(model.training))


def on_a_weight(write):
    return lambda model: write(weight := any_weight(model), like(weight))


EDITS = {
    "in place": on_a_weight(lambda weight, values: weight.copy_(values)),
    "one element": on_a_weight(lambda weight, _: weight.view(-1)[random.randrange(weight.numel())].add_(0.5)),
    "through data": on_a_weight(lambda weight, values: weight.data.copy_(values)),
    "new data": on_a_weight(lambda weight, values: setattr(weight, "data", values)),
    "set_": on_a_weight(lambda weight, values: weight.set_(values)),
    "through numpy": on_a_weight(lambda weight, values: weight.detach().numpy().__setitem__(..., values.numpy())),
    "numpy's memory": on_a_weight(lambda weight, values: setattr(weight, "data", torch.from_numpy(values.numpy()))),
    "inference mode": on_a_weight(torch.inference_mode()(lambda weight, values: weight.copy_(values))),
    "new parameter": lambda model: setattr(model.head, "weight", nn.Parameter(like(model.head.weight))),
    "load_state_dict": lambda model: model.load_state_dict(other_state(model)),
    "load with assign": lambda model: model.load_state_dict(other_state(model), assign=True),
    "load by swapping": load_by_swapping,
    "from a vector": from_vector,
    "sgd": step_with(torch.optim.SGD),
    "foreach": step_with(torch.optim.SGD, foreach=True),
    "fused adam": step_with(torch.optim.Adam, fused=True),
    "buffer": lambda model: random.choice(list(model.buffers())).add_(1),
    "double and back": lambda model: model.double().float(),
    "share_memory": lambda model: model.share_memory(),
    "freeze": lambda model: model.requires_grad_(random.random() < 0.5),
    "train": lambda model: model.train(),
    "eval": lambda model: model.eval(),
}
# A model without its original has no Python state.
EDITS_OF_AN_ORIGINAL = {
    "attribute": lambda model: setattr(model, "gain", random.choice([0.5, 1.0, 2.0])),
    "unread attribute": lambda model: setattr(model, "note", random.random()),
    "plain tensor in place": lambda model: model.shift.normal_(),
    "new plain tensor": lambda model: setattr(model, "shift", torch.randn(8)),
    "new child": lambda model: setattr(model, "head", nn.Linear(model.head.in_features, 8).train(model.training)),
    "tie": lambda model: setattr(getattr(model, "second", nn.Module()), "bias", model.first.bias),
    "parametrization": add_parametrization,
    "one part's mode": lambda model: model.norm.train(not model.norm.training),
}
# Each takes a way into a weight's memory, which a later step writes through.
ALIASES = {
    "data": lambda weight: weight.data,
    "view": lambda weight: weight.detach()[:],
    "numpy": lambda weight: weight.detach().numpy(),
    "dlpack": lambda weight: torch.from_dlpack(weight.detach()),
}


def pickled(model):
    return pickle.loads(pickle.dumps(model))


# How the wrapper is copied, and how its twin is.
COPIES = {
    "copy": (copy.copy, copy.copy),
    "deepcopy": (copy.deepcopy, copy.deepcopy),
    "pickle": (pickled, copy.deepcopy),
    "compile again": (kiln.compile, lambda twin: twin),
    "torch.save": (lambda fast: torch.load(saved(fast, torch.save), weights_only=False), copy.deepcopy),
    "kiln.save": (lambda fast: kiln.load(saved(fast), weights_only=False), copy.deepcopy),
}


@dataclasses.dataclass
class Pair:
    fast: nn.Module
    twin: nn.Module
    # The cases that `fast` has been called in, which a file of it must serve.
    served: set = dataclasses.field(default_factory=set)

    def __post_init__(self):
        self.weights = len(list(self.twin.parameters()))

    @property
    def is_bare(self):
        return kiln.original(self.fast) is None

    @property
    def has_lost_a_tie(self):
        """Then a model without its original has no trace that is right, and must refuse to run or be saved."""
        return self.is_bare and len(list(self.twin.parameters())) != self.weights

    @property
    def case(self):
        """What decides which trace a call needs."""
        tied = len(list(self.twin.parameters()))
        return tuple(part.training for part in self.twin.modules()), self.twin.gain, tied


class Lifetime:
    def __init__(self, seed, folder):
        self.random, self.folder, self.log = random.Random(seed), folder, []
        torch.manual_seed(seed)
        self.cls = (Dense, Convolutional)[seed % 2]
        model = self.cls().eval()
        twin = copy.deepcopy(model)
        example = self.random.choice([None, (torch.randn(self.cls.shape),)])
        shapes = ({0: torch.export.Dim("batch", min=2, max=8)},) if example and seed % 3 == 0 else None
        self.pairs = [Pair(kiln.compile(model, example_inputs=example, dynamic_shapes=shapes), twin)]
        self.aliases = []

    def pick(self, table):
        self.log.append(name := self.random.choice(list(table)))
        return table[name]

    def on_both(self, action, first, second):
        """With the same random numbers."""
        seed, results = self.random.getrandbits(32), []
        for subject in (first, second):
            random.seed(seed), torch.manual_seed(seed)
            results.append(action(subject))
        return results

    def add(self, pair):
        if len(self.pairs) == MOST_PAIRS:
            self.pairs.remove(self.random.choice(self.pairs[1:]))
        self.pairs.append(pair)

    def edit(self, pair):
        edit = self.pick(EDITS if pair.is_bare else EDITS | EDITS_OF_AN_ORIGINAL)
        if edit is EDITS["share_memory"]:
            # PyTorch frees the memory that a NumPy or DLPack view points to.
            self.aliases.clear()
        self.on_both(edit, self.random.choice([pair.fast, kiln.original(pair.fast) or pair.fast]), pair.twin)

    def take_alias(self, pair):
        take = self.pick(ALIASES)
        self.aliases.append(self.on_both(lambda model: take(any_weight(model)), pair.fast, pair.twin))

    def write_through_alias(self, pair):
        def write(alias):
            values = like(torch.empty(alias.shape))
            alias[...] = values if torch.is_tensor(alias) else values.numpy()

        if self.aliases:
            self.on_both(write, *self.random.choice(self.aliases))

    def train_one_step(self, pair):
        def step(model):
            with torch.enable_grad():
                model.requires_grad_()(torch.randn(self.cls.shape)).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            model.zero_grad()

        if not pair.is_bare:
            self.on_both(step, pair.fast, pair.twin)

    def warm_up(self, pair):
        example = self.random.choice([(), (torch.randn(self.cls.shape),)])
        generator = torch.get_rng_state()
        if not pair.is_bare or pair.case in pair.served:
            kiln.warm_up(pair.fast, *example)
        assert torch.equal(torch.get_rng_state(), generator)

    def reset(self, pair):
        kiln.reset(pair.fast)
        if not pair.is_bare:
            pair.served.clear()

    def duplicate(self, pair):
        of_wrapper, of_twin = self.pick(COPIES)
        if not (pair.is_bare and of_wrapper is copy.copy):
            self.add(Pair(of_wrapper(pair.fast), of_twin(pair.twin), {pair.case} & pair.served))

    def load_alone(self, pair):
        kiln.save(pair.fast, path := self.folder / "model.pt")
        loaded = kiln.load(path, mmap=self.random.random() < 0.5)
        self.add(Pair(loaded, copy.deepcopy(pair.twin), {pair.case} & pair.served))

    def load_into_another(self, pair):
        twin, own = copy.deepcopy(pair.twin), copy.deepcopy(pair.twin)
        own.load_state_dict(other_state(own))
        own.shift = torch.randn(8)
        self.add(Pair(kiln.load(saved(pair.fast), original=own.train(self.random.random() < 0.5)), twin))

    def call(self, pair):
        assert_close(*self.on_both(lambda model: model(torch.randn(self.cls.shape)), pair.fast, pair.twin), **TOLERANCE)

    def check(self, pair):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* has changed since its dynamic sizes were declared")
                # A call that fills a cache gives no trace, and one that records a write is not counted as compiled.
                for _ in range(2 if getattr(pair.twin, "mask", False) is None else 1):
                    self.call(pair)
        except kiln.InputMismatch:
            assert pair.is_bare
            assert pair.case not in pair.served
            return
        with compiled_calls(pair.fast):
            self.call(pair)
        pair.served.add(pair.case)
        for members in (nn.Module.named_parameters, nn.Module.named_buffers):
            assert_close(dict(members(pair.fast)), dict(members(pair.twin)), **TOLERANCE)

    def step(self):
        """Several things may happen between two calls, so that a save meets an edit which no call has seen."""
        actions = [self.edit] * 6 + [self.take_alias, self.write_through_alias, self.duplicate, self.warm_up] * 2
        actions += [self.train_one_step, self.load_alone, self.load_into_another, self.reset]
        for action in self.random.choices(actions, k=self.random.randint(1, 3)):
            position = self.random.randrange(len(self.pairs))
            self.log.append(f"{action.__name__} of {position}")
            pair = self.pairs[position]
            # A wrapper that has not been called yet is rightly saved with a warning.
            with ignoring(kiln.SaveWarning):
                action(pair)
            if pair.has_lost_a_tie:
                with pytest.raises(kiln.InputMismatch, match="one tensor"):
                    self.call(pair)
                self.pairs = [other for other in self.pairs if other.twin is not pair.twin]
        for position, pair in enumerate(self.pairs):
            self.log.append(f"check {position}")
            self.check(pair)


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))])
def test_a_wrapper_and_its_twin_agree_through_a_random_lifetime(seed, full, tmp_path, request):
    if request.node.get_closest_marker("slow") and not full:
        pytest.skip("only --full runs every seed")
    lifetime = Lifetime(seed, tmp_path)
    try:
        for _ in range(STEPS):
            lifetime.step()
    except Exception as error:
        error.add_note("after: " + ", ".join(lifetime.log))
        raise
