"""The environment that holds ONNX Runtime and OpenVINO. It sees the main one's PyTorch, and leaves it unchanged."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

from ..support.settings import PEER_PACKAGES


def python(cache: Path) -> Path:
    """The environment's interpreter. The first use installs it, and raises `CalledProcessError` where pip fails."""
    folder, wanted = cache / "peers", PEER_PACKAGES
    interpreter, installed = folder / "bin" / "python", folder / wanted.name
    if interpreter.exists() and installed.exists() and installed.read_text() == wanted.read_text():
        return interpreter
    print(f"Installing ONNX Runtime and OpenVINO into {folder} (100 MB)", file=sys.stderr)
    venv.create(folder, system_site_packages=True, clear=True, symlinks=True)
    pip = [str(interpreter), "-m", "pip", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "--no-deps", "--requirement", str(wanted)], check=True, stdout=sys.stderr)
    shutil.copy(wanted, installed)
    return interpreter
