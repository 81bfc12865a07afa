"""Clang's RealtimeSanitizer ends a program that locks, allocates or calls the system in a real-time section."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
from support import BUILD


class Denoiser(nn.Module):
    """A causal convolution that keeps its last samples, and then a recurrent layer that keeps its state."""

    def __init__(self):
        super().__init__()
        self.convolution, self.memory, self.out = nn.Conv1d(1, 16, 5), nn.GRU(16, 32), nn.Linear(32, 1)
        self.register_buffer("tail", torch.zeros(1, 1, 4))
        self.register_buffer("hidden", torch.zeros(1, 1, 32))

    def forward(self, block):
        samples = torch.cat([self.tail, block], -1)
        self.tail = samples[..., -4:]
        features, self.hidden = self.memory(self.convolution(samples).relu().permute(2, 0, 1), self.hidden)
        return self.out(features).permute(1, 2, 0)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path, libraries = tmp_path_factory.mktemp("real_time") / "stream", Path(sys.prefix) / "lib"
    command = [Path(sys.prefix) / "bin/clang++", "-fsanitize=realtime", BUILD / "tests/libreal_time_stream.a"]
    for folder in (BUILD, libraries):
        command += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    subprocess.run([*command, "-lkiln", "-ltorch_cpu", "-lc10", "-o", path], check=True)
    return path


@pytest.mark.usefixtures("no_grad")
def test_a_bound_call_streams_in_real_time_and_an_ordinary_one_does_not(program, tmp_path):
    model = Denoiser().eval()
    fast = kiln.compile(model)
    fast(torch.randn(1, 1, 64))
    kiln.save(fast, tmp_path / "model.pt")

    def run(kind):
        return subprocess.run([program, tmp_path / "model.pt", kind], capture_output=True, text=True, check=False)

    bound = run("bound")
    assert bound.returncode == 0, bound.stdout + bound.stderr
    expected = [model((torch.arange(64.0).view(1, 1, 64) + block) % 7 - 3).sum() for block in range(600)]
    assert_close(torch.tensor(list(map(float, bound.stdout.split()))), torch.stack(expected), rtol=1e-4, atol=1e-4)
    assert "RealtimeSanitizer: unsafe-library-call" in run("ordinary").stderr
