# What the tests, the benchmarks and the linters need beside environment.yml. `./dev` adds it when one of them first runs.
name: kiln
channels:
  - conda-forge
dependencies:
  - pytest
  - pytest-xdist
  - torchvision=0.28.0=cpu*
  - timm
  # Without these versions, py-rattler pairs the newest transformers with a sentence-transformers that cannot import it.
  - transformers=4.57
  - sentence-transformers=5.3
  - lightning
  - distributed
  - numba
  - pandas
  - scikit-build-core
  - clang-tools=22
  - clangxx=22
  - compiler-rt=22
  - ruff
  - mypy
  - pip:
      - expecttest
      - import-linter
      # conda-forge's build needs an older protobuf than LibTorch does.
      - mlflow-skinny
