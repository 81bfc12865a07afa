name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    # The installation tests use Debian's compiler and LLVM.
    container: debian:12
    timeout-minutes: 90
    steps:
      - name: Install what ./dev starts from
        run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates git python3-pip
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/run

  arm:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: ./dev test
      - run: ./dev demo
