# What building kiln and running the demo needs. `./dev` installs it into .env/.
name: kiln
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch=2.13.0=cpu_mkl*
  - libtorch=2.13.0=cpu_mkl*
  # The patch release that conda-forge has clang-tools for, so that adding those replaces nothing.
  - llvmdev=22.1.0
  - libdeflate
  - xxhash
  - zlib
  - zstd
  - gxx_linux-64=15
  - cmake
  - ninja
  - ccache
  - mold
  - nlohmann_json
  - gtest
  - cli11
  - pybind11
  - cloudpickle
  - scikit-learn
  - pip
