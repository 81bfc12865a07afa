"""A separate CMake project uses kiln, installed or fetched, with PyPI's LibTorch and without Python."""

import re
import shutil

import pytest

from readme import assert_readme_program_ran_compiled, readme_code
from user import HERE, build_variables, dynamic_symbols, run, unusual_libraries

NO_PYTHON = ("-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON", "-DCMAKE_DISABLE_FIND_PACKAGE_Python3=ON")


@pytest.fixture(scope="module")
def cmake(scratch):
    return lambda *arguments, **options: run("cmake", *arguments, env=build_variables(scratch), **options)


@pytest.fixture(scope="module")
def prefix(scratch, clone, pytorch, cmake):
    """An installation that has been moved, and whose source and build are gone."""
    source = clone("cmake-source")
    cmake("--preset=release", "-Bbuild", f"-DCMAKE_PREFIX_PATH={pytorch}/torch/share/cmake", *NO_PYTHON, cwd=source)
    cmake("--build", "build", cwd=source)
    cmake("--install", "build", "--prefix", scratch / "installed", cwd=source)
    shutil.rmtree(source)
    return (scratch / "installed").rename(scratch / "moved here")


@pytest.fixture
def readme_project(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(readme_code("cmake"))
    (tmp_path / "main.cpp").write_text(readme_code("cpp"))
    return tmp_path


def test_the_readmes_project_runs_a_model_from_python(prefix, cmake, with_wheel, readme_project):
    with_wheel.python("-c", readme_code("python"), cwd=readme_project)
    cmake("-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix}", *NO_PYTHON, cwd=readme_project)
    cmake("--build", "build", cwd=readme_project)
    assert_readme_program_ran_compiled(run("build/app", cwd=readme_project))
    assert "linear" in run(prefix / "bin/kiln", "bench", "net.pt", "--seconds", 0, cwd=readme_project)


def test_find_package_names_a_libtorch_that_kiln_was_not_built_for(prefix, cmake, readme_project):
    other = readme_project / "other/share/cmake/Torch"
    other.mkdir(parents=True)
    (other / "TorchConfig.cmake").touch()
    (other / "TorchConfigVersion.cmake").write_text('set(PACKAGE_VERSION "2.99.0")\n')
    printed = cmake("-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix};{readme_project}/other", cwd=readme_project, code=1)
    assert f"but {other} is 2.99.0. Build kiln against that one." in " ".join(printed.split())


def test_the_library_exports_only_public_names_and_needs_neither_python_nor_llvm(prefix):
    [library] = prefix.glob("lib*/libkiln.so")
    assert unusual_libraries(library) == set()
    names = dynamic_symbols(library)
    assert "kiln::explain(kiln::Compiled const&)" in names
    # Static data of LibTorch's inline functions is LibTorch's, and must stay shared: see cmake/exports.map.
    ours = [name.removeprefix("guard variable for ") for name in names]
    ours = [name for name in ours if not name.startswith(("at::", "c10::", "torch::"))]
    headers = "".join(header.read_text() for header in prefix.glob("include/kiln/*.h"))
    public = set(re.findall(r"(?:class|struct) KILN_API (\w+)|KILN_API [^(;]*?(\w+|operator<<)\(", headers))
    public = {name for pair in public for name in pair if name}
    first_name = re.compile(r"(?:[\w -]+ (?:for|to) )?kiln::(?:detail::)?(operator<<|\w+)")
    assert [name for name in ours if not ((found := first_name.match(name)) and found[1] in public)] == []


def test_fetch_content_builds_kiln_inside_a_project(scratch, repository, pytorch, cmake):
    project = shutil.copytree(HERE / "fetching", scratch / "fetching")
    cmake(
        "-Bbuild",
        f"-DKILN_URL={repository.as_uri()}",
        f"-DCMAKE_PREFIX_PATH={pytorch}/torch/share/cmake",
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_CXX_FLAGS_RELEASE=-O2 -DNDEBUG",
        *NO_PYTHON,
        cwd=project,
    )
    cmake("--build", "build", cwd=project)
    assert ": 1 compiled call, 0 fallback calls" in run("build/app", cwd=project)
