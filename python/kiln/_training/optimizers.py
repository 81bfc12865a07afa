"""The steps of torch.optim's SGD, Adam and AdamW, as ops on tensors alone.

PyTorch's own work out their factors in Python, from a step count and a learning rate that are new on each step. No
trace of those would hold twice.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

Group = dict[str, Any]
State = dict[str, torch.Tensor]

# The entries of a group that a schedule may change.
SCHEDULED = frozenset({"lr", "weight_decay", "betas", "eps", "momentum", "dampening"})


class Rates:
    """A group's scheduled numbers, in a tensor that plans read."""

    def __init__(self, group: Group) -> None:
        self._numbers = _numbers_of(group)
        self.tensor = torch.tensor(self._numbers, dtype=torch.float64)

    def follow(self, group: Group) -> tuple[bool, bool] | None:
        """Takes the group's numbers, and returns what the choice of ops depends on. None where one is no number."""
        numbers = _numbers_of(group)
        if not all(isinstance(number, int | float) for number in numbers):
            return None
        if numbers != self._numbers:
            self.tensor.copy_(torch.tensor(numbers, dtype=torch.float64))
            self._numbers = numbers
        return group["weight_decay"] != 0, group.get("momentum", 0) != 0


_rates: "weakref.WeakKeyDictionary[Optimizer, dict[int, Rates]]" = weakref.WeakKeyDictionary()


def _numbers_of(group: Group) -> tuple[Any, ...]:
    if "betas" in group:
        return group["lr"], group["weight_decay"], *group["betas"], group["eps"]
    return group["lr"], group["weight_decay"], group["momentum"], group["dampening"]


def rates_of(optimizer: Optimizer, position: int) -> Rates:
    """They are the same for each trace, so that traces for different sizes can share a plan."""
    known = _rates.setdefault(optimizer, {})
    if position not in known:
        known[position] = Rates(optimizer.param_groups[position])
    known[position].follow(optimizer.param_groups[position])
    return known[position]


def _state_names(group: Group) -> tuple[str, ...]:
    if "betas" not in group:
        return ("momentum_buffer",) if group["momentum"] != 0 else ()
    return "step", "exp_avg", "exp_avg_sq", *(("max_exp_avg_sq",) if group["amsgrad"] else ())


def can_stand_in(optimizer: Optimizer) -> bool:
    """The first step of a parameter makes its state, and is left to PyTorch."""
    is_scaled = any(getattr(optimizer, name, None) is not None for name in ("grad_scale", "found_inf"))
    if type(optimizer) not in (SGD, Adam, AdamW) or is_scaled or optimizer.defaults["differentiable"]:
        return False
    for group in optimizer.param_groups:
        if group.get("capturable") or not all(isinstance(number, int | float) for number in _numbers_of(group)):
            return False
        for parameter in (one for one in group["params"] if one.grad is not None):
            state = optimizer.state.get(parameter, {})
            tensors = [parameter, parameter.grad, *(state.get(name) for name in _state_names(group))]
            if not all(map(_is_plain, tensors)):
                return False
    return True


def _is_plain(tensor: torch.Tensor | None) -> bool:
    is_dense = tensor is not None and tensor.is_cpu and tensor.layout == torch.strided
    return tensor is not None and is_dense and tensor.dtype in (torch.float32, torch.float64)


@torch.no_grad()
def step(optimizer: Optimizer, group: Group, rates: Rates) -> None:
    update = _adam(group, *rates.tensor.unbind()) if "betas" in group else _sgd(group, *rates.tensor.unbind())
    for parameter in group["params"]:
        if parameter.grad is not None:
            update(
                parameter, -parameter.grad if group["maximize"] else parameter.grad, optimizer.state.get(parameter, {})
            )


Update = Callable[[torch.Tensor, torch.Tensor, State], None]


def _sgd(group: Group, *rates: torch.Tensor) -> Update:
    rate, decay, momentum, dampening = rates
    share = 1 - dampening

    def update(parameter: torch.Tensor, gradient: torch.Tensor, state: State) -> None:
        if group["weight_decay"] != 0:
            gradient = gradient + parameter * decay
        if group["momentum"] != 0:
            velocity = state["momentum_buffer"].mul_(momentum).add_(gradient * share)
            if not group["nesterov"]:
                gradient = velocity
            elif group["foreach"]:
                # PyTorch's own leaves this sum in the `.grad` field.
                gradient.add_(velocity * momentum)
            else:
                gradient = gradient + velocity * momentum
        parameter.sub_(gradient * rate)

    return update


def _adam(group: Group, *rates: torch.Tensor) -> Update:
    rate, decay, beta1, beta2, epsilon = rates
    shrinkage, share1, share2 = 1 - rate * decay, 1 - beta1, 1 - beta2

    def update(parameter: torch.Tensor, gradient: torch.Tensor, state: State) -> None:
        count = state["step"].add_(1)
        if group["weight_decay"] != 0 and group["decoupled_weight_decay"]:
            parameter.mul_(shrinkage)
        elif group["weight_decay"] != 0:
            gradient = gradient + parameter * decay
        mean = state["exp_avg"].add_((gradient - state["exp_avg"]) * share1)
        square = state["exp_avg_sq"].mul_(beta2).add_(gradient * share2 * gradient)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].copy_(torch.maximum(state["max_exp_avg_sq"], square))
        spread = square.sqrt() * (1 - beta2**count).rsqrt() + epsilon
        parameter.sub_(mean * (rate / (1 - beta1**count)) / spread)

    return update
