"""PyTorch's own databases of operators and modules: a fixed slice, or with `--full` every sample."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kiln

RUNNER = Path(__file__).with_name("run_database.py")


@pytest.fixture
def run_database(full, show, tmp_path):
    def run(database, *quick_slice, gradients=False):
        tally = tmp_path / "tally.json"
        command = [sys.executable, RUNNER, database, "--json", tally, *(() if full else quick_slice)]
        command += ["--gradients"] if gradients else []
        environment = os.environ | {"PYTHONPATH": str(Path(kiln.__file__).parent.parent), "OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        show(f"{database}{', gradients' if gradients else ''}{'' if full else ', a slice'}:\n{done.stdout}")
        return json.loads(tally.read_text())

    return run


def compiled_share(tally):
    counts = tally["counts"]["float32"]
    return (counts["generated"] + counts["with ATen steps"]) / sum(counts.values())


def test_operators_agree_with_eager_and_run_compiled(run_database, full):
    tally = run_database("op_db", "--every", "5", "--samples", "2")
    assert compiled_share(tally) >= 0.95
    assert len(tally["computing"]) >= (150 if full else 30)


def test_modules_agree_with_eager_and_run_compiled(run_database):
    tally = run_database("module_db", "--every", "3", "--samples", "2")
    assert compiled_share(tally) >= 0.95


@pytest.mark.parametrize(("database", "every"), [("op_db", "7"), ("module_db", "4")])
def test_gradients_agree_with_eager_and_run_compiled(run_database, database, every):
    counts = run_database(database, "--every", every, "--samples", "2", gradients=True)["counts"]["float32"]
    compiled = counts["generated"] + counts["with ATen steps"]
    assert compiled >= 0.8 * (compiled + counts.get("fell back", 0))
