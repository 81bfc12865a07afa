"""pip installs kiln in each of its ways, and what it installed runs with no compiler, LLVM, PATH or home."""

import pytest

from checks import assert_does_the_main_job
from readme import readme_code
from user import Environment, dynamic_symbols, unusual_libraries


def test_a_wheel_works_in_another_environment(with_wheel, tmp_path):
    assert_does_the_main_job(with_wheel, tmp_path)
    assert ": 4 compiled calls, 0 fallback calls" in with_wheel.python("-c", readme_code("python"), cwd=tmp_path)


@pytest.mark.parametrize("way", ["folder", "git"])
def test_pip_builds_for_the_pytorch_that_is_there(way, scratch, clone, repository, pytorch, tmp_path):
    environment = Environment(scratch / f"with-{way}", pytorch)
    before = environment.torch_version()
    if way == "folder":
        environment.pip("install", ".", cwd=clone("folder-source"))
    else:
        environment.pip("install", f"git+{repository.as_uri()}")
    assert environment.torch_version() == before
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
    major, minor, _ = with_wheel.torch_version().split(".")
    [metadata] = with_wheel.packages.glob("torch_kiln-*.dist-info/METADATA")
    assert f"Requires-Dist: torch=={major}.{minor}.*" in metadata.read_text()
    printed = with_wheel.python("-c", "import torch; torch.__version__ = '2.99.0'; import kiln", code=1)
    assert f"kiln was built for PyTorch {with_wheel.torch_version()}, but PyTorch 2.99.0 is installed" in printed
