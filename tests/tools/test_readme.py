"""The README's Python saves a model that its C++ runs. The build compiles the C++ as `readme_program`."""

import subprocess
import sys

from readme import assert_readme_program_ran_compiled, readme_code


def test_the_readmes_programs_run_compiled(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", readme_code("python")], cwd=tmp_path, text=True)
    assert ": 4 compiled calls, 0 fallback calls" in printed
    assert_readme_program_ran_compiled(subprocess.check_output("readme_program", cwd=tmp_path, text=True))
