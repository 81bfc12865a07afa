"""kiln works under each supported PyTorch after the oldest, and files pass between them."""

import shutil

import pytest

from checks import assert_does_the_main_job, assert_runs_saved_files
from readme import readme_code
from user import SYSTEM_PATH, Environment, run, shell_variables

pytestmark = pytest.mark.slow

NEWER_TORCHES = ("2.14", "2.15", "2.16")
TEST_PACKAGES = (
    "pytest pytest-xdist expecttest torchvision timm transformers sentence-transformers lightning mlflow-skinny "
    "distributed numba pandas scikit-learn"
).split()
# They run programs that only a checkout builds.
NEED_A_CHECKOUT = "cpp_program_embeds or readmes_programs"


@pytest.fixture(scope="module", params=NEWER_TORCHES)
def newer(request, scratch, repository):
    environment = Environment(scratch / f"torch-{request.param}")
    # An empty environment must get the newest.
    if request.param != NEWER_TORCHES[-1]:
        environment.pip("install", "--no-compile", f"torch=={request.param}.*")
    environment.pip("install", "--no-compile", f"git+{repository.as_uri()}")
    assert environment.torch_version().startswith(f"{request.param}.")
    # With kiln's own dependencies alone, which NumPy is not among.
    assert ": 4 compiled calls, 0 fallback calls" in environment.python("-c", readme_code("python"), cwd=scratch)
    environment.pip("install", "--no-compile", f"torch=={request.param}.*", *TEST_PACKAGES)
    yield environment
    shutil.rmtree(environment.folder)


def test_files_pass_to_and_from_the_oldest_pytorch(with_wheel, newer, tmp_path):
    for writer, reader in ((with_wheel, newer), (newer, with_wheel)):
        folder = tmp_path / writer.torch_version()
        assert_does_the_main_job(writer, folder)
        assert_runs_saved_files(reader, folder)


def test_the_package_and_the_command_name_a_pytorch_that_they_were_not_built_for(wheel, with_wheel, newer, tmp_path):
    environment = Environment(tmp_path / "mismatched", newer.packages)
    environment.pip("install", "--no-deps", "--ignore-installed", wheel)
    message = f"kiln was built for PyTorch {with_wheel.torch_version()}, but PyTorch {newer.torch_version()}"
    assert message in environment.python("-c", "import kiln", code=1)
    assert message in environment.kiln("--version", code=1)


def test_the_python_tests_pass(newer, clone):
    programs = newer.folder / "bin"
    run(
        *(programs / "pytest", "--numprocesses=logical", "--dist=loadfile", "--tb=short"),
        *("-k", f"not ({NEED_A_CHECKOUT})", "tests/python", "tests/tools"),
        cwd=clone(f"tests-{newer.folder.name}"),
        env=shell_variables() | {"PATH": f"{programs}:{SYSTEM_PATH}"},
    )
