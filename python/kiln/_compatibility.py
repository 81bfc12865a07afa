"""Refuses a PyTorch that the extension module was not built for, which would otherwise fail on a missing symbol."""

import torch

from ._build import TORCH_VERSION

if torch.__version__.split(".")[:2] != TORCH_VERSION.split(".")[:2]:
    raise ImportError(
        f"kiln was built for PyTorch {TORCH_VERSION}, but PyTorch {torch.__version__} is installed. "
        f"Install torch=={TORCH_VERSION}, or build kiln for this one: "
        "`pip install --no-cache-dir --force-reinstall --no-deps` with kiln's folder or git URL."
    )
