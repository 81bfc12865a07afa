"""An environment that holds other engines. It sees the main one's PyTorch, and leaves it unchanged."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from .process import EngineFailure


def python(folder: Path, wanted: Path) -> Path:
    """The environment's interpreter. The first use installs the packages that the file `wanted` lists."""
    interpreter, installed = folder / "bin" / "python", folder / wanted.name
    if interpreter.exists() and installed.exists() and installed.read_text() == wanted.read_text():
        return interpreter
    print(f"Installing the packages of {wanted} into {folder}, which may take minutes", file=sys.stderr)
    venv.create(folder, system_site_packages=True, clear=True, symlinks=True)
    pip = [str(interpreter), "-m", "pip", "--disable-pip-version-check", "install", "--no-deps", "--requirement"]
    # llama.cpp is built from its source, and only with this does it use all of this CPU's instructions.
    native = os.environ | {"CMAKE_ARGS": "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"}
    if subprocess.run([*pip, str(wanted)], check=False, stdout=sys.stderr, env=native).returncode != 0:
        raise EngineFailure("pip could not install it")
    shutil.copy(wanted, installed)
    return interpreter
