"""The README's code, for the tests that run it."""

import re
from pathlib import Path


def readme_code(language):
    [code] = re.findall(rf"```{language}\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL)
    return code


def assert_readme_program_ran_compiled(printed):
    assert printed.count(": 1 compiled call, 0 fallback calls") == 2, printed
    assert "through ATen" not in printed
