"""A user's side of an installation: the system's compiler and LLVM, PyPI's PyTorch, and nothing of `.env/`'s."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[1]
PYTHON = os.environ.get("KILN_PYTHON", sys.executable)
SYSTEM_PATH = "/usr/bin:/bin"

# What the library, the module and the command may ask of the loader: PyTorch's own, and what any Debian has.
RUNTIME_LIBRARIES = re.compile(r"ld-linux-(x86-64|aarch64)|lib(c|m|gcc_s|stdc\+\+|z|zstd|gomp|c10|torch_cpu)")


def run(*command, cwd=None, code=0, env=None):
    """Gives all that the command printed. Its variables are `env` alone, so by default it has no compiler or home."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={"PATH": "", **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == code, done.stdout
    return done.stdout


def shell_variables():
    """This process's variables, for their proxies and certificates, without those that `./dev` added."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("CONDA_", "PYTHON", "CCACHE_"))}
    return kept | {"PATH": SYSTEM_PATH, "CC": "cc", "CXX": "c++"}


def build_variables(scratch):
    """Each build is in `build/` inside a copy of the source in `scratch`, so that ccache sees the same paths in all."""
    return shell_variables() | {
        "TMPDIR": str(scratch),
        "SKBUILD_BUILD_DIR": "build",
        "CCACHE_BASEDIR": str(scratch),
        "CMAKE_CXX_COMPILER_LAUNCHER": shutil.which("ccache"),
        "CMAKE_BUILD_PARALLEL_LEVEL": os.environ.get("KILN_JOBS", str(os.cpu_count())),
    }


def dynamic_symbols(binary):
    listed = run("nm", "--dynamic", "--defined-only", "--demangle", binary, env={"PATH": SYSTEM_PATH})
    return [line.split(maxsplit=2)[2] for line in listed.splitlines()]


def unusual_libraries(binary):
    listed = run("readelf", "--dynamic", binary, env={"PATH": SYSTEM_PATH})
    needed = re.findall(r"NEEDED.*\[(.*)\.so", listed)
    assert "libc10" in needed
    return {name for name in needed if not RUNTIME_LIBRARIES.fullmatch(name)}


class Environment:
    """A new virtual environment. With `torch`, the packages in that folder count as installed in it."""

    def __init__(self, folder, torch=None):
        self.folder = folder
        run(PYTHON, "-m", "venv", folder)
        [self.packages] = folder.glob("lib/python3.*/site-packages")
        if torch:
            (self.packages / "torch.pth").write_text(f"{torch}\n")

    def pip(self, *arguments, cwd=None):
        return run(self.folder / "bin/pip", *arguments, cwd=cwd, env=build_variables(self.folder.parent))

    def python(self, *arguments, **options):
        return run(self.folder / "bin/python", "-P", *arguments, **options)

    def torch_version(self):
        return self.python("-c", "from importlib.metadata import version; print(version('torch'))").strip()

    def kiln(self, *arguments, **options):
        return run(self.folder / "bin/kiln", *arguments, **options)
