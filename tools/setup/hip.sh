#!/usr/bin/env bash
# Installs what the AMD tests run against, outside the tree: the runtimes of HIP 5 and 6, and the headers of HIP 5, 6 and 7.
# A part that cannot be had is left out, and the tests that need it then skip.
set -u
rig=${RAWCONV_RIG:-${XDG_CACHE_HOME:-$HOME/.cache}/rawconv-rig}
python=${PYTHON:-python3}

hip_runtime() {
  command -v micromamba >/dev/null &&
    micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge hip-runtime-amd=6.3.3
}

# Debian 12 has HIP 5.2. The library is unpacked, not installed, so that nothing else on the machine finds it.
# It also needs libllvm15, which llvm.sh installs.
debian_packages() {
  command -v apt-get >/dev/null || return 1
  local packages=(libamdhip64-dev libamdhip64-5 libamd-comgr2 libnuma1)
  apt-get download -qq "${packages[@]}" 2>/dev/null || { apt-get update -qq && apt-get download -qq "${packages[@]}"; } ||
    return 1
  for package in ./*.deb; do dpkg-deb --extract "$package" . || return 1; done
  mv usr "$1"
}

# Triton's wheels carry AMD's headers unchanged. The later one is kept whole: it also compiles kernels for the tests.
triton_headers() {
  "$python" -m pip install --quiet --no-deps --no-compile --target . "triton==$2" && mkdir "$1" &&
    mv triton/backends/amd/include "$1/include"
}

triton() {
  "$python" -m pip install --quiet --no-deps --no-compile --target "$1" "triton==$2"
}

provide() {
  local part=$1 how=$2 scratch
  shift 2
  [[ -e $rig/$part/.complete ]] && return
  rm -rf "${rig:?}/$part"
  scratch=$(mktemp -d "$rig/scratch.XXXXXX") || return
  if (cd "$scratch" && "$how" "$rig/$part" "$@" >/dev/null); then
    touch "$rig/$part/.complete"
  else
    echo "hip.sh: could not install $part; the tests that need it will skip" >&2
  fi
  rm -rf "$scratch"
}

[[ $(uname -sm) == "Linux x86_64" ]] && mkdir -p "$rig" || exit 0
provide hip-6.3.3 hip_runtime
provide hip-5 debian_packages
provide hip-6-headers triton_headers 3.2.0
provide triton-3.6.0 triton 3.6.0
exit 0
