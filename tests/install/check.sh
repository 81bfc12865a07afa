#!/usr/bin/env bash
# check.sh BUILD_FOLDER: installs kiln, moves the installation, and uses it from a separate project.
set -euo pipefail

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cmake --install "$1" --prefix "$scratch/installed"
prefix="$scratch/moved here"
mv "$scratch/installed" "$prefix"
cp -r "$(dirname "$0")/consumer" "$scratch/"
cd "$scratch"

cmake -S consumer -B build -G Ninja -DCMAKE_PREFIX_PATH="$prefix"
cmake --build build
env -i build/consumer
env -i "$prefix/bin/kiln" bench model.pt --seconds 0

library=$(find "$prefix" -name libkiln.so)
exported=$(nm --dynamic --defined-only --demangle "$library")
if grep -E ' [A-Za-z] (llvm::|LLVM|nlohmann::|std::|kiln::(ir|serialize|runtime|trace|codegen|lower|passes)::)' <<<"$exported"; then
  echo "The library exports the private names above." >&2
  exit 1
fi
if readelf --dynamic "$library" | grep -E 'NEEDED.*(python|LLVM)'; then
  echo "The library needs the libraries above, and should not." >&2
  exit 1
fi
