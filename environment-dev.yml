# What the tests, the benchmarks and the linters need beside environment.yml. `./dev` adds it when one of them first runs.
name: kiln
channels:
  - conda-forge
dependencies:
  - pytest
  - pytest-xdist
  - torchvision=0.28.0=cpu*
  - timm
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
      - accelerate
      - expecttest
      - import-linter
      # conda-forge's build needs an older protobuf than LibTorch does.
      - mlflow-skinny
      - peft
      # The versions that pip gives users. conda-forge's are older.
      - sentence-transformers==6.3.*
      - transformers==5.27.*
