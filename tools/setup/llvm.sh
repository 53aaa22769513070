#!/usr/bin/env bash
# Installs the LLVM tools that the tests use as oracles for AMD code objects and offload bundles.
# Does nothing where they are present, or without root or apt; the tests that need them then skip.
set -u
version=22

if command -v "llvm-readelf-$version" >/dev/null && command -v "clang-offload-bundler-$version" >/dev/null &&
  command -v clang-15 >/dev/null; then
  exit 0
fi
if [[ $(id -u) != 0 ]] || ! command -v apt-get >/dev/null; then
  echo "llvm.sh: needs root and apt-get; install llvm-$version, clang-tools-$version and clang-15 yourself" >&2
  exit 0
fi

# clang-15 is the last compiler that writes code object v2 and v3.
packages=("llvm-$version" "clang-$version" "clang-tools-$version" "lld-$version" clang-15)
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "${packages[@]}" >/dev/null ||
  echo "llvm.sh: could not install ${packages[*]}" >&2
exit 0
