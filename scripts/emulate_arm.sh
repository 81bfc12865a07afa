#!/usr/bin/env bash
# Runs a program from build-arm/ under QEMU, on the CPU that QEMU_CPU names.
set -euo pipefail

# A test that starts its own program again cannot execute Arm code directly. It gets this script as its name instead.
if [[ $1 != --* ]]; then
  export KILN_EMULATED_PROGRAM=$1
  shift
fi
script=$(realpath "$0")
exec qemu-aarch64 -L "${script%/scripts/*}/build-arm/root" -0 "$script" "$KILN_EMULATED_PROGRAM" "$@"
