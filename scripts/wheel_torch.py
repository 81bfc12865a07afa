"""Chooses the PyTorch that a wheel is built for, and pins the wheel to it.

PyTorch's C++ interface changes with each minor version. So where the environment that pip was run from has a PyTorch,
the wheel is built for that one, even under build isolation: the user keeps their version and downloads no second copy.
scikit-build-core calls the hooks, and CMake runs this file for the folder.
"""

import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

# What pip chooses where there is no PyTorch yet: the newest that is tested.
DEFAULT_TORCH = "torch>=2.13,<2.17"


def users_torch() -> Path | None:
    # pip isolates a build through Python's environment variables, which -E ignores.
    script = "import importlib.util as util; spec = util.find_spec('torch'); print(spec and spec.origin or '')"
    origin = subprocess.check_output([sys.executable, "-E", "-P", "-c", script], text=True).strip()
    return Path(origin).parent if origin else None


def torch_folder() -> Path:
    return users_torch() or Path(str(metadata.distribution("torch").locate_file("torch")))


def get_requires_for_dynamic_metadata(_settings: Mapping[str, object]) -> list[str]:
    return [] if users_torch() else [DEFAULT_TORCH]


def dynamic_metadata(_settings: Mapping[str, object], _project: Mapping[str, object]) -> dict[str, list[str]]:
    torch, *_ = metadata.distributions(name="torch", path=[str(torch_folder().parent)])
    major, minor, *_ = torch.version.split(".")
    return {"dependencies": [f"torch=={major}.{minor}.*", "cloudpickle>=3"]}


def dynamic_wheel(_settings: Mapping[str, object]) -> dict[str, bool]:
    return {"dependencies": True}


if __name__ == "__main__":
    print(torch_folder())
