"""Runs `main_job.py` and the `kiln` command in an environment where kiln is installed."""

import numpy
import torch

from user import HERE


def assert_does_the_main_job(environment, folder):
    folder.mkdir(exist_ok=True)
    environment.python(HERE / "main_job.py", "save", cwd=folder)
    assert_runs_saved_files(environment, folder)


def assert_runs_saved_files(environment, folder):
    environment.python(HERE / "main_job.py", "load", cwd=folder)
    x, expected = torch.load(folder / "example.pt")
    numpy.save(folder / "x.npy", x.numpy())
    environment.kiln("run", "kiln_save.pt", "--input", "x=x.npy", "--output", "y.npy", cwd=folder)
    torch.testing.assert_close(torch.from_numpy(numpy.load(folder / "y.npy")), expected)
