#!/usr/bin/env bash
# Fills the folder that stands in for an Arm machine's root, for `./dev test --arm`.
#
#   arm_root.sh install ROOT    unpacks Debian's arm64 packages and PyPI's aarch64 LibTorch
#   arm_root.sh describe ROOT CPU    writes what Linux would say of two cores of one of QEMU's CPUs
set -euo pipefail

# LLVM's CMake package checks for its programs too, so these come with the libraries.
llvm=(llvm-22-dev llvm-22 llvm-22-linker-tools llvm-22-runtime llvm-22-tools libllvm22)
libraries=(libcli11-dev libdeflate-dev libdeflate0 libgtest-dev libxxhash-dev libzstd-dev libzstd1 nlohmann-json3-dev
  zlib1g zlib1g-dev)
# PyPI's LibTorch is built for CUDA, and does not load without these two of its libraries.
wheels=('torch==2.13.0' 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-cupti==13.0.*')

install() {
  local root=$1 downloads=$1.downloads package link
  cmp -s "$0" "$root/.installed" && return
  rm -rf "$root" "$downloads"
  mkdir -p "$root" "$downloads"/{lists/partial,archives/partial}
  cd "$downloads"

  # With a state of its own, apt leaves this machine's packages alone.
  touch status
  local apt=(apt-get --quiet=2 -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State=$downloads"
    -o "Dir::State::status=$downloads/status" -o "Dir::Cache=$downloads" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" download "${llvm[@]}" "${libraries[@]}"
  for package in *.deb; do dpkg-deb --extract "$package" "$root"; done
  cp -a /usr/aarch64-linux-gnu/lib/*.so* "$root/lib/"
  find "$root" -type l -lname '/*' | while read -r link; do ln -sfn "$root$(readlink "$link")" "$link"; done
  # It is named by its place on an Arm machine, and no part of LLVM that kiln links needs it.
  sed -i 's|/usr/lib/aarch64-linux-gnu/libz3.so;||' "$root/usr/lib/llvm-22/lib/cmake/llvm/LLVMExports.cmake"

  python -m pip install --quiet --root-user-action=ignore --no-deps --no-compile --only-binary=:all: --python-version=3.12 \
    --platform=manylinux{2014,_2_25,_2_28}_aarch64 --target="$root/wheels" "${wheels[@]}"
  rm -rf "$downloads"
  cp "$0" "$root/.installed"
}

# QEMU would show the program this machine's own files, on which LibTorch crashes.
describe() {
  local root=$1 part features='fp asimd evtstrm aes pmull sha1 sha2 crc32 cpuid' core
  case $2 in
    cortex-a72) part=d08 ;;
    neoverse-n1) part=d0c features+=' atomics fphp asimdhp asimdrdm asimddp' ;;
    max*) part=d4f features+=' atomics fphp asimdhp asimdrdm asimddp i8mm bf16' ;;
  esac
  local cpus=$root/sys/devices/system/cpu
  mkdir -p "$root/proc" "$cpus"/cpu{0,1}/regs/identification
  echo 0-1 | tee "$cpus"/{online,possible,present} >/dev/null
  for core in 0 1; do
    echo "0x00000000410f${part}0" >"$cpus/cpu$core/regs/identification/midr_el1"
    printf '%s\t: %s\n' processor "$core" Features "$features" 'CPU implementer' 0x41 'CPU architecture' 8 \
      'CPU variant' 0x0 'CPU part' "0x$part" 'CPU revision' 0
    echo
  done >"$root/proc/cpuinfo"
}

"$@"
