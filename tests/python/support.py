"""Assertions and processes that the tests share."""

import contextlib
import io
import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import torch
from torch.testing import assert_close

import kiln

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parent.parent / "examples"
BUILD = Path(kiln._C.__file__).parents[2]


@contextlib.contextmanager
def compiled_calls(fast, count=1):
    """Asserts that the block runs this many plans of `fast`, and that nothing falls back."""
    before = kiln.explain(fast)
    yield
    after = kiln.explain(fast)
    assert after.fallback_calls == before.fallback_calls, after
    assert after.compiled_calls - before.compiled_calls == count, after


def other_values(value):
    """`value` with new numbers in each floating-point tensor, in the same layout."""

    def renewed(tensor):
        if not tensor.is_floating_point():
            return tensor
        memory = torch.randn(tensor.untyped_storage().nbytes() // tensor.element_size()).to(tensor.dtype)
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return torch.utils._pytree.tree_map_only(torch.Tensor, renewed, value)


def assert_as_eager(fast, *args, eager=None, **kwargs):
    """Calls `fast` so that it traces if it has to, then with other values, which a plan must serve."""
    eager = eager or kiln.original(fast)
    assert_close(fast(*args, **kwargs), eager(*args, **kwargs))
    args, kwargs = other_values((args, kwargs))
    with compiled_calls(fast):
        result = fast(*args, **kwargs)
    assert_close(result, eager(*args, **kwargs))


@contextlib.contextmanager
def one_warning(category, *parts):
    """Asserts that the block gives one of kiln's warnings, with each of `parts` in it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [warning for warning in caught if warning.category.__module__ == "kiln"]
    assert [warning.category for warning in ours] == [category], [str(warning.message) for warning in ours]
    for part in parts:
        assert part in str(ours[0].message)


@contextlib.contextmanager
def running_the_original(fast, *parts):
    """Asserts that no plan serves a whole call in the block, and that `explain` gives one cause with `parts`."""
    before = kiln.explain(fast)
    yield
    after = kiln.explain(fast)
    assert after.compiled_calls - after.followed_calls == before.compiled_calls - before.followed_calls, after
    [reason] = {*after.fallback_reasons, *after.follow_reasons} - {*before.fallback_reasons, *before.follow_reasons}
    assert all(part in reason for part in parts), reason


@contextlib.contextmanager
def ignoring(category):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", category)
        yield


def saved(fast, save=kiln.save):
    file = io.BytesIO()
    save(fast, file)
    file.seek(0)
    return file


def run_python(*arguments, cwd, with_tests=True, **environment):
    """Runs a new interpreter, which must succeed, and returns what it printed."""
    path = [str(Path(kiln.__file__).parent.parent), *([str(TESTS)] if with_tests else [])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)} | environment
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_script(source, *arguments, cwd, name="script.py", **settings):
    script = Path(cwd) / name
    script.write_text(textwrap.dedent(source))
    return run_python(script, *arguments, cwd=cwd, **settings)
