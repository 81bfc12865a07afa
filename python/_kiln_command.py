"""The wheel's `kiln` command. It starts the native program with the libraries of this environment's PyTorch.

It lies outside the package, so that starting it imports neither.
"""

import os
import runpy
import signal
import sys
from importlib import import_module, metadata


def main() -> None:
    package = metadata.distribution("torch-kiln").locate_file("kiln")
    torch = metadata.distribution("torch")
    # Importing kiln, and so PyTorch, takes seconds. It is left to judge only a version that differs.
    if torch.version.partition("+")[0] != runpy.run_path(f"{package}/_build.py")["TORCH_VERSION"]:
        try:
            import_module("kiln")
        except ImportError as error:
            sys.exit(str(error))
    folders = [str(torch.locate_file("torch/lib")), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(f"{package}/bin/kiln", ["kiln", *sys.argv[1:]])
