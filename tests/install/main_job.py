"""What an installed kiln is for, as a script: `save` and `load` use the files in the current folder."""

import multiprocessing
import sys
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.testing import assert_close

import kiln

KEPT = Path(__file__).parents[1] / "serialize/files/format1"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.norm = nn.LayerNorm(16)
        self.lstm = nn.LSTM(16, 10, batch_first=True)

    def forward(self, x):
        tokens = self.norm(self.stem(x).flatten(2).transpose(1, 2)).unsqueeze(1)
        attended = nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).squeeze(1)
        return self.lstm(attended)[0][:, -1].softmax(-1)


@torch.no_grad()
def assert_runs_compiled(fast, x, expected):
    before = kiln.explain(fast).compiled_calls
    assert_close(fast(x), expected)
    report = kiln.explain(fast)
    assert (report.compiled_calls - before, report.fallback_calls, report.aten_ops) == (1, 0, {}), report


def openmp_runtimes():
    mapped = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    return {path for path in mapped if path.name.startswith(("libgomp", "libomp", "libiomp"))}


def save():
    net = Net().eval()
    fast = kiln.compile(net, example_inputs=(torch.randn(32, 3, 16, 16),), strict=True)
    x = torch.randn(32, 3, 16, 16)
    expected = net(x).detach()
    assert_runs_compiled(fast, x, expected)
    assert len(openmp_runtimes()) == 1, openmp_runtimes()
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(
            target=assert_runs_compiled, args=(fast, x, expected), daemon=True
        )
        child.start()
        child.join(300)
        assert child.exitcode == 0, method
    ranged = kiln.compile(net, example_inputs=(x[:1],), dynamic_shapes=({0: torch.export.Dim("batch", max=32)},))
    kiln.save(ranged, "ranged.pt")
    kiln.save(fast, "kiln_save.pt")
    torch.save(fast, "torch_save.pt")
    torch.save((x, expected), "example.pt")


def load():
    x, expected = torch.load("example.pt")
    for name in ("kiln_save.pt", "torch_save.pt"):
        assert_runs_compiled(kiln.load(name), x, expected)
        restored = kiln.load(name, weights_only=False)
        assert type(kiln.original(restored)) is Net
        assert_runs_compiled(restored, x[:5], expected[:5])
    assert_runs_compiled(torch.load("torch_save.pt"), x, expected)
    ranged = kiln.load("ranged.pt")
    for count in (3, 32, 7):
        assert_runs_compiled(ranged, x[:count], expected[:count])
    assert kiln.explain(ranged).compilations == 1
    # conda-forge's PyTorch wrote this one.
    arrays = numpy.load(KEPT / "module.npz")
    x, expected = (torch.from_numpy(arrays[name]) for name in ("in.input", "out.0"))
    assert_runs_compiled(kiln.load(KEPT / "module_kiln_save.pt"), x, expected)


if __name__ == "__main__":
    torch.manual_seed(0)
    {"save": save, "load": load}[sys.argv[1]]()
