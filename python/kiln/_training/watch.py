"""Watches one recorded run of a training step."""

import functools
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, _use_grad_for_differentiable

from .. import _C
from .._guards import checks
from .._guards.watch import Findings, LastRun, Watch
from . import optimizers

# Each of torch.optim's steps is this function, around the optimizer's own.
_STEP = _use_grad_for_differentiable(print).__code__


class StepWatch(Watch):
    def __init__(
        self,
        original: object,
        forward: Callable[..., Any],
        modules: Collection[torch.nn.Module],
        last: LastRun,
        inputs: list[torch.Tensor],
    ) -> None:
        self._fields: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        # By `id`, the groups of the optimizers that kiln has stepped.
        self._groups: dict[int, optimizers.Group] = {}
        super().__init__(original, forward, modules, last, inputs, revocable=False)
        self._calls.may_go_backward = True

    def on_reach(self, value: object) -> None:
        if (
            isinstance(value, torch.Tensor)
            and value.is_leaf
            and (value.requires_grad or value.grad is not None or isinstance(value, torch.nn.Parameter))
        ):
            self._fields.append((value, value.grad))

    def on_start(self, frame: FrameType) -> None:
        if frame.f_code is _STEP and not self.quiet_frame:
            optimizer = frame.f_locals["args"][0]
            closure = [*frame.f_locals["args"][1:], *frame.f_locals["kwargs"].values()]
            is_own = frame.f_locals["func"].__module__ in ("torch.optim.sgd", "torch.optim.adam")
            if is_own and not any(closure) and optimizers.can_stand_in(optimizer):
                self._stand_in(optimizer, frame)
                return
        super().on_start(frame)

    def _stand_in(self, optimizer: Optimizer, frame: FrameType) -> None:
        """Makes the step, and leaves PyTorch's own no gradients to make it with."""
        self.reads.name_attributes(("param_groups", "state", "defaults", "grad_scale", "found_inf"))
        self.reads.reach(optimizer, "optimizer")
        for position, group in enumerate(optimizer.param_groups):
            rates = _C.unrecorded(functools.partial(optimizers.rates_of, optimizer, position))
            self.reads.add(checks.probe(functools.partial(rates.follow, group)), "param_groups")
            self._groups[id(group)] = group
            optimizers.step(optimizer, group, rates)
        hidden = [(one, one.grad) for group in optimizer.param_groups for one in group["params"]]
        for parameter, _ in hidden:
            parameter.grad = None

        def leave(result: object) -> None:
            self.quiet_frame = None
            for parameter, gradient in hidden:
                parameter.grad = gradient

        self.quiet_frame, self.exits[frame] = frame, leave

    def finish(self, outputs: list[torch.Tensor], unlisted_result: str, modules_changed: bool) -> Findings:
        found = super().finish(outputs, unlisted_result, modules_changed)
        if not self._calls.goes_backward:
            return found._replace(refusal="it goes backward in some calls only", may_settle=True)
        return found._replace(checks=list(map(self._open_to_schedules, found.checks)), gradient_fields=self._fields)

    def _open_to_schedules(self, check: checks.Check) -> checks.Check:
        """A group's numbers need no guard where nothing but the step can have read them."""
        if not isinstance(check, checks.Entries) or id(check.mapping) not in self._groups:
            return check
        readers = (code for code in self.reads.codes.values() if "param_groups" in code.co_names)
        if self.reads.has_other_holders(check.mapping) or any(
            code.co_qualname != "Optimizer.zero_grad" for code in readers
        ):
            return check
        keys = optimizers.SCHEDULED
        return check._replace(expected=checks.select(check.mapping, keys, inverted=True), keys=keys)
