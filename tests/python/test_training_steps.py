"""A function that goes backward and steps an optimizer is compiled whole, and leaves all as eager does."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import optim
from torch.testing import assert_close

import kiln
import models
from support import compiled_calls, ignoring, run_script

OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, lr=0.1),
    "sgd_nesterov": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "sgd_foreach": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "sgd_fused": functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.1, fused=True),
    "adam": functools.partial(optim.Adam, lr=0.01, weight_decay=0.01),
    "adam_amsgrad": functools.partial(optim.Adam, lr=0.01, amsgrad=True, maximize=True, foreach=True),
    "adam_fused": functools.partial(optim.Adam, lr=0.01, fused=True),
    "adamw": functools.partial(optim.AdamW, lr=0.01),
    "adamw_fused": functools.partial(optim.AdamW, lr=0.01, betas=(0.8, 0.9), fused=True),
}
# One finds the backward pass, and one is traced with the optimizer's state in place.
STEPS_TO_COMPILE = 3


class Job:
    def __init__(self, make_optimizer, model=None):
        torch.manual_seed(0)
        self.model = model or models.mlp()
        self.optimizer = make_optimizer(self.model.parameters())

    def __call__(self, x, labels):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(x), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        return loss.detach()

    def state(self):
        gradients = [one.grad for one in self.model.parameters()]
        return dict(self.model.state_dict()), self.optimizer.state_dict()["state"], gradients


def run(step, count, seed=1, make_input=lambda size: torch.randn(size, 4), size=8, after=lambda: None):
    torch.manual_seed(seed)
    results = []
    for _ in range(count):
        results.append(step(make_input(size), torch.randint(2, (size,))))
        after()
    return results


def assert_alike(step, job, twin, count=4, **settings):
    assert_close(run(step, count, **settings), run(twin, count, **settings))
    assert_close(job.state(), twin.state())


def warmed_up(make_optimizer, kind=Job):
    job, twin = kind(make_optimizer), kind(make_optimizer)
    step = kiln.compile(job.__call__)
    assert_alike(step, job, twin, STEPS_TO_COMPILE, seed=0)
    return step, job, twin


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_one_plan_of_generated_code(name):
    step, job, twin = warmed_up(OPTIMIZERS[name])
    with compiled_calls(step, 4):
        assert_alike(step, job, twin)
    report = kiln.explain(step)
    assert (report.followed_calls, report.aten_ops, report.compiled_backward_passes >= 4) == (0, {}, True), report
    assert job.optimizer.state_dict()["param_groups"] == twin.optimizer.state_dict()["param_groups"]


def test_dropout_keeps_its_stream_and_batch_norm_its_statistics():
    torch.manual_seed(0)
    model = models.Cnn()
    job, twin = (Job(OPTIMIZERS["sgd_nesterov"], copy.deepcopy(model)) for _ in range(2))
    step = kiln.compile(job.__call__)
    assert_alike(step, job, twin, STEPS_TO_COMPILE, seed=0, make_input=models.images)
    with compiled_calls(step, 4):
        assert_alike(step, job, twin, make_input=models.images)


@pytest.mark.parametrize("name", ["sgd_nesterov", "adamw"])
def test_a_schedule_needs_no_new_plan(name):
    job, twin = Job(OPTIMIZERS[name]), Job(OPTIMIZERS[name])
    step = kiln.compile(job.__call__)
    ours, theirs = (optim.lr_scheduler.OneCycleLR(one.optimizer, 0.05, total_steps=20) for one in (job, twin))
    assert_close(run(step, STEPS_TO_COMPILE, after=ours.step), run(twin, STEPS_TO_COMPILE, after=theirs.step))
    compilations = kiln.explain(step).compilations
    with compiled_calls(step, 10):
        assert_close(run(step, 10, after=ours.step), run(twin, 10, after=theirs.step))
    assert_close(job.state(), twin.state())
    assert kiln.explain(step).compilations == compilations


CHANGES = {
    "loaded_state": lambda job: job.optimizer.load_state_dict(copy.deepcopy(job.optimizer.state_dict())),
    "cleared_state": lambda job: job.optimizer.state.clear(),
    "new_optimizer": lambda job: setattr(job, "optimizer", OPTIMIZERS["sgd"](job.model.parameters())),
    "frozen_layer": lambda job: job.model[0].requires_grad_(False),
    "no_decay": lambda job: job.optimizer.param_groups[0].update(weight_decay=0),
    "eager_step": lambda job: run(job, 1),
    "new_weights": lambda job: job.model[0].weight.data.fill_(0.5),
    "gradient_hook": lambda job: job.model[0].weight.register_hook(lambda gradient: gradient * 0),
    "step_hook": lambda job: job.optimizer.register_step_post_hook(lambda *_: job.model[0].bias.data.mul_(0.5)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_counts(change):
    step, job, twin = warmed_up(OPTIMIZERS["adamw"])
    assert_alike(step, job, twin, seed=2)
    for one in (job, twin):
        CHANGES[change](one)
    assert_alike(step, job, twin, 6)


def test_sizes_that_vary_are_as_eager():
    step, job, twin = warmed_up(OPTIMIZERS["adamw"])
    with ignoring(kiln.FallbackWarning):
        for size in [5, 9, 3, 12, 7, 4, 11, 6, 5, 9]:
            assert_alike(step, job, twin, 3, seed=size, size=size)
    assert kiln.explain(step).compiled_backward_passes >= 4


class Accumulating(Job):
    def __call__(self, x, labels):
        F.cross_entropy(self.model(x), labels).backward()


class ZeroingLast(Job):
    def __call__(self, x, labels):
        F.cross_entropy(self.model(x), labels).backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)


class TwoHalves(Job):
    def __call__(self, x, labels):
        for half in (slice(0, 4), slice(4, 8)):
            F.cross_entropy(self.model(x[half]), labels[half]).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


@pytest.mark.parametrize("kind", [Accumulating, ZeroingLast, TwoHalves])
def test_other_ways_to_handle_gradients_are_compiled_too(kind):
    step, job, twin = warmed_up(OPTIMIZERS["adam"], kind)
    with compiled_calls(step, 4):
        assert_alike(step, job, twin)


class Reporting(Job):
    def __call__(self, x, labels):
        return super().__call__(x, labels).item()


def test_a_step_that_returns_a_number_runs_compiled():
    step, job, twin = warmed_up(OPTIMIZERS["adamw"], Reporting)
    assert_close(run(step, 12), run(twin, 12), rtol=1e-5, atol=1e-6)
    assert_close(job.state(), twin.state())
    assert kiln.explain(step).compiled_calls > 0


class Adversarial(Job):
    """The first layer is the generator. Its graph outlives the other's backward pass and update."""

    def __call__(self, x, labels):
        generator, critic = self.model[0], self.model[2]
        fake = generator(x)
        for inputs, sign in ((fake.detach(), 1), (fake, -1)):
            self.optimizer.zero_grad()
            loss = F.cross_entropy(critic(inputs), labels) * sign
            loss.backward()
            self.optimizer.step()
        return loss.item()


def test_a_step_may_go_backward_through_two_graphs():
    step, job, twin = warmed_up(OPTIMIZERS["sgd"], Adversarial)
    assert_close(run(step, 12), run(twin, 12), rtol=1e-5, atol=1e-6)
    assert_close(job.state(), twin.state())
    assert kiln.explain(step).compiled_backward_passes > 0


def test_the_gradients_of_an_earlier_step_keep_their_values():
    step, job, _ = warmed_up(OPTIMIZERS["sgd"])
    kept = job.model[0].weight.grad
    values = kept.clone()
    with compiled_calls(step):
        run(step, 1)
    assert torch.equal(kept, values)
    assert not torch.equal(job.model[0].weight.grad, values)


@pytest.mark.parametrize("kind", [optim.RMSprop, optim.Adagrad, optim.NAdam, optim.Adafactor])
def test_other_optimizers_stay_right(kind):
    step, job, twin = warmed_up(functools.partial(kind, lr=0.01))
    assert_alike(step, job, twin, 10)


def test_a_pickled_step_resumes_elsewhere_to_the_same_losses(tmp_path):
    step, _, _ = warmed_up(OPTIMIZERS["adamw"])
    run(step, 2)
    torch.save(step, tmp_path / "step.pt")
    script = """
        import torch, kiln
        from test_training_steps import run

        step = torch.load("step.pt", weights_only=False)
        torch.save(run(step, 8, seed=5), "losses.pt")
        assert kiln.explain(step).compiled_calls >= 5
    """
    run_script(script, cwd=tmp_path)
    assert_close(torch.load(tmp_path / "losses.pt"), run(step, 8, seed=5))
