#!/usr/bin/env bash
# Cross-compiles the CPU kernels for 64-bit Arm, and runs `fastmlr check` on them under QEMU, with
# Arm's own Python and torch. Its arguments go to `fastmlr check`. All it fetches stays in build/arm.
# It needs Debian 12, with the packages cmake, g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/.."
work=${ARM_FOLDER:-$PWD/build/arm}
root=$work/root site=$work/site

if [ ! -e "$work/fetched" ]; then
  mkdir -p "$work"/apt/{lists,archives}/partial "$root"
  touch "$work/apt/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$work/apt"
    -o Dir::State::status="$work/apt/status" -o Dir::Cache="$work/apt")
  "${apt[@]}" update
  "${apt[@]}" install --yes --download-only --no-install-recommends python3.11 libpython3.11-dev libstdc++6
  for package in "$work"/apt/archives/*.deb; do dpkg --extract "$package" "$root"; done
  platforms=(--platform=manylinux{2014,_2_{18,24,25,26,27,28}}_aarch64 --python-version=3.11)
  python3 -m pip install --quiet --no-compile --only-binary=:all: "${platforms[@]}" --target="$site" \
    'torch==2.11.*' numpy scipy safetensors typer rich pybind11
  touch "$work/fetched"
fi

printf '#!/bin/sh\nPYTHONPATH="%s" exec qemu-aarch64 -L "%s" "%s/usr/bin/python3.11" -P "$@"\n' \
  "$site" "$root" "$root" >"$work/python"
chmod +x "$work/python"

cmake -S . -B "$work/build" -DCMAKE_BUILD_TYPE=Release -DFASTMLR_CUDA=OFF -DFASTMLR_WERROR=ON \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -DPython_EXECUTABLE="$work/python" -DPython_INCLUDE_DIR="$root/usr/include/python3.11" \
  -DPYTHON_MODULE_EXTENSION=.so -Dpybind11_DIR="$site/pybind11/share/cmake/pybind11"
cmake --build "$work/build" --parallel 2

rm -rf "$site/fastmlr"
git ls-files fastmlr | xargs cp --parents --target-directory="$site"
cmake --install "$work/build" --prefix "$site"
"$work/python" -m fastmlr check --backend=cpu "$@"
