import subprocess

import pytest


@pytest.fixture
def command(tmp_path):
    """Runs `kiln` in the test's folder. Gives its standard output, or its standard error where `code` is not 0."""

    def run(*arguments, code=0):
        done = subprocess.run(["kiln", *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == code, done.stderr
        assert (done.stdout if code else done.stderr) == ""
        return done.stderr if code else done.stdout

    return run
