"""TorchScript's entry points, where they are defined: since PyTorch 2.16, `torch.jit` does not offer them."""

from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["freeze", "load", "save", "script", "trace"]
