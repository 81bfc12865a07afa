import shutil

import pytest

from user import CHECKOUT, PYTHON, SYSTEM_PATH, Environment, run, shell_variables

OLDEST_TORCH = "2.13"


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def repository(scratch):
    """The checkout's files as they are now, committed or not, in a git repository of their own."""
    folder = scratch / "repository"
    git = {"PATH": SYSTEM_PATH}
    listing = ("-c", "safe.directory=*", "ls-files", "--cached", "--others", "--exclude-standard")
    for name in run("git", *listing, cwd=CHECKOUT, env=git).splitlines():
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    identity = ("-c", "user.name=kiln", "-c", "user.email=")
    for command in (("init", "--initial-branch=main"), ("add", "."), (*identity, "commit", "--message=kiln")):
        run("git", *command, cwd=folder, env=git)
    return folder


@pytest.fixture(scope="session")
def clone(repository, scratch):
    return lambda name: shutil.copytree(repository, scratch / name)


@pytest.fixture(scope="session")
def pytorch(scratch):
    """A folder that holds PyPI's PyTorch. It takes 5 GB with CUDA's libraries, so it is kept for the next run."""
    tag = run(PYTHON, "-c", "import sys; print(sys.implementation.cache_tag)").strip()
    folder = CHECKOUT / "build-install" / f"torch-{OLDEST_TORCH}-{tag}"
    if not folder.exists():
        partial = folder.with_name("partial")
        shutil.rmtree(partial, ignore_errors=True)
        install = ("-m", "pip", "install", "--no-compile", "--target", partial, f"torch=={OLDEST_TORCH}.*", "numpy")
        run(Environment(scratch / "downloader").folder / "bin/python", *install, env=shell_variables())
        partial.rename(folder)
    return folder


@pytest.fixture(scope="session")
def wheel(scratch, clone, pytorch):
    source = clone("wheel-source")
    Environment(scratch / "builder", pytorch).pip("wheel", "--no-deps", "--wheel-dir", scratch / "wheels", source)
    shutil.rmtree(source)
    [built] = (scratch / "wheels").iterdir()
    return built


@pytest.fixture(scope="session")
def with_wheel(scratch, pytorch, wheel):
    environment = Environment(scratch / "with wheel", pytorch)
    environment.pip("install", wheel)
    return environment
