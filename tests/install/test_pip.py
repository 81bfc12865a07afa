"""pip installs kiln in each of its ways, and what it installed runs with no compiler, LLVM, PATH or home."""

import numpy
import pytest
import torch

from readme import readme_code
from user import HERE, Environment, dynamic_symbols, unusual_libraries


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


def torch_version(environment):
    return environment.python("-c", "from importlib.metadata import version; print(version('torch'))").strip()


def test_a_wheel_works_in_another_environment(with_wheel, tmp_path):
    assert_does_the_main_job(with_wheel, tmp_path)
    assert ": 1 compiled call, 0 fallback calls" in with_wheel.python("-c", readme_code("python"), cwd=tmp_path)


@pytest.mark.parametrize("way", ["folder", "git"])
def test_pip_builds_for_the_pytorch_that_is_there(way, scratch, clone, repository, pytorch, tmp_path):
    environment = Environment(scratch / f"with-{way}", pytorch)
    before = torch_version(environment)
    if way == "folder":
        environment.pip("install", ".", cwd=clone("folder-source"))
    else:
        environment.pip("install", f"git+{repository.as_uri()}")
    assert torch_version(environment) == before
    assert_does_the_main_job(environment, tmp_path)


def test_a_wheel_carries_its_llvm_and_hides_it(with_wheel):
    [module] = with_wheel.packages.glob("kiln/_C.*.so")
    assert unusual_libraries(module) == {"libtorch_python"}
    assert unusual_libraries(with_wheel.packages / "kiln/bin/kiln") == set()
    assert [name for name in dynamic_symbols(module) if name.startswith(("llvm::", "LLVM"))] == []


def test_importing_kiln_adds_little_to_importing_torch(with_wheel):
    # The thread's own time, which a busy machine does not stretch.
    script = "import torch; from time import thread_time as now; start = now(); import kiln; print(now() - start)"
    assert min(float(with_wheel.python("-c", script)) for _ in range(3)) < 0.2


def test_a_wheel_pins_its_pytorch_and_refuses_another(with_wheel):
    major, minor, _ = torch_version(with_wheel).split(".")
    [metadata] = with_wheel.packages.glob("torch_kiln-*.dist-info/METADATA")
    assert f"Requires-Dist: torch=={major}.{minor}.*" in metadata.read_text()
    printed = with_wheel.python("-c", "import torch; torch.__version__ = '2.99.0'; import kiln", code=1)
    assert f"kiln was built for PyTorch {torch_version(with_wheel)}, but PyTorch 2.99.0 is installed" in printed


@pytest.fixture(scope="module")
def newest(scratch, repository):
    """An environment with the newest PyTorch that kiln builds against."""
    environment = Environment(scratch / "newest")
    environment.pip("install", "--no-compile", "torch==2.16.*", "numpy")
    environment.pip("install", "--no-compile", f"git+{repository.as_uri()}")
    return environment


@pytest.mark.slow
def test_files_pass_between_the_oldest_pytorch_and_the_newest(with_wheel, newest, tmp_path):
    assert torch_version(newest).startswith("2.16.")
    for writer, reader in ((with_wheel, newest), (newest, with_wheel)):
        folder = tmp_path / torch_version(writer)
        assert_does_the_main_job(writer, folder)
        assert_runs_saved_files(reader, folder)


@pytest.mark.slow
def test_the_package_and_the_command_name_a_pytorch_that_they_were_not_built_for(scratch, wheel, with_wheel, newest):
    environment = Environment(scratch / "mismatched", newest.packages)
    environment.pip("install", "--no-deps", "--ignore-installed", wheel)
    message = f"kiln was built for PyTorch {torch_version(with_wheel)}, but PyTorch {torch_version(newest)}"
    assert message in environment.python("-c", "import kiln", code=1)
    assert message in environment.kiln("--version", code=1)
