"""transformers 4 builds a mask with `vmap`, which no trace can hold. Inside a step it broadcasts, as version 5 does."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

in_step = contextvars.ContextVar("kiln_in_step", default=False)
_with_vmap: Any = getattr(masking_utils, "_vmap_for_bhqkv", None)


def _over_all_indices(mask_function: Callable[..., torch.Tensor], bh_indices: bool = True) -> Any:
    if not in_step.get() or not bh_indices:
        return _with_vmap(mask_function, bh_indices)

    def mask(*indices: torch.Tensor) -> torch.Tensor:
        spread = [one.view([-1 if dim == own else 1 for dim in range(4)]) for own, one in enumerate(indices)]
        return mask_function(*spread).expand([len(one) for one in indices])

    return mask


if _with_vmap is not None:
    masking_utils._vmap_for_bhqkv = _over_all_indices
