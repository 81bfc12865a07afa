import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.fixture
def bench(tmp_path):
    def run(*arguments, code=0):
        outputs = ["--cache", tmp_path, "--json", tmp_path / "run.json", "--chart", tmp_path / "run.svg"]
        command = [sys.executable, "-m", "bench", "--rounds=2", "--round-seconds=0", "--threads=1", *outputs]
        done = subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True, check=False)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stderr if code else done.stdout

    return run


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_engines_are_checked_and_measured_and_one_that_is_wrong_is_shown_as_failed(bench, tmp_path):
    bench("policy_mlp", "--engines=torchscript", "--prepare")
    (artefact,) = tmp_path.glob("*/policy_mlp-x1/torchscript-t1/model.pt")
    torch.jit.trace(torch.nn.Linear(64, 8), torch.zeros(1, 64)).save(artefact)
    printed = bench("policy_mlp", "--engines=kiln,eager,torchscript")

    (workload,) = json.loads((tmp_path / "run.json").read_text())["workloads"]
    kiln, eager, wrong = workload["engines"].values()
    for result in (kiln, eager):
        assert result["failure"] is None
        assert result["error"] < 1e-5
        assert len(result["round_ms"]) == 2
    assert kiln["generated_share"] > 0
    assert kiln["restart_phases"].keys() == {"trace", "optimise", "generate", "pack"}
    assert min(kiln["restart_phases"].values()) > 0
    assert sum(kiln["restart_phases"].values()) < kiln["restart_seconds"]
    assert workload["fastest_peer"] == "eager"
    assert workload["kiln_speed_up"] == eager["median_ms"] / kiln["median_ms"]

    assert "differs from eager's" in wrong["failure"]
    assert "median_ms" not in wrong
    assert "TorchScript failed on policy_mlp" in printed
    assert "failed" in printed.splitlines()[-1]
    assert {"kiln", "eager", "TorchScript", "failed"} <= set(
        ElementTree.parse(tmp_path / "run.svg").getroot().itertext()
    )


def test_an_engine_that_cannot_be_capped_is_not_compared_with_capped_ones(bench):
    assert "onnxruntime cannot be capped to avx2" in bench("--cpu=avx2", "--engines=kiln,onnxruntime", code=2)


def test_the_first_argument_names_another_benchmark():
    command = [sys.executable, "-m", "bench", "files", "1", "--rounds=1"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "load what was just saved" in printed
