"""Keeps a forked child that calls a wrapper on one thread.

PyPI's PyTorch ships libgomp, which hangs in a child that uses the thread pool of its parent. Plans avoid that by
themselves, but a recorded run and the ATen steps of a plan use PyTorch's own setting.
"""

import os

import torch

from ._guards import checks

_process = {"forks": 0}
_forks_handled = 0


def _note_fork() -> None:
    _process["forks"] += 1


os.register_at_fork(after_in_child=_note_fork)


def prepare_process() -> checks.Check:
    """Returns a check that fails in the next forked child, which must then call this again."""
    global _forks_handled
    if _forks_handled != _process["forks"]:
        _forks_handled = _process["forks"]
        torch.set_num_threads(1)
    return checks.all_entries(_process)
