"""`./dev` sets up a new checkout on a machine without conda, however it is interrupted or doubled."""

import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from user import SYSTEM_PATH, run, shell_variables

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def checkout(clone):
    """A checkout whose first set-up was killed halfway."""
    if found := [tool for tool in ("micromamba", "mamba", "conda") if shutil.which(tool, path=SYSTEM_PATH)]:
        pytest.skip(f"{found[0]} is in {SYSTEM_PATH}, so it cannot be hidden")
    folder = clone("checkout")
    with subprocess.Popen(["./dev", "demo"], cwd=folder, env=shell_variables(), start_new_session=True) as dev:
        while not any(folder.glob(".env/lib/*")):
            assert dev.poll() is None
            time.sleep(0.05)
        os.killpg(dev.pid, signal.SIGKILL)
    assert (folder / ".env.partial").exists()
    return folder


def test_two_demos_at_once_finish_an_interrupted_set_up(checkout):
    with ThreadPoolExecutor() as pool:
        printed = list(pool.map(lambda _: run("./dev", "demo", cwd=checkout, env=shell_variables()), range(2)))
    assert "".join(printed).count("using py-rattler") == 1
    assert "".join(printed).count("Loading and classifying") == 2


def test_the_tests_pass_there(checkout):
    printed = run("./dev", "test", cwd=checkout, env=shell_variables())
    assert "using py-rattler" in printed
    assert "100% tests passed" in printed
