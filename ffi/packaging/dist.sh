#!/usr/bin/env bash
# Packs one installed tree as a wheel and as a tarball. It publishes nothing.
set -euo pipefail

if [[ ${1:--} = -* ]]; then
    cat >&2 <<'END'
usage: ffi/packaging/dist.sh FOLDER [OPTION...]
  The options are those of ffi/install.sh, and --portable by default. For another processor:
  ffi/packaging/dist.sh dist --portable --target aarch64-unknown-linux-gnu
END
    exit 2
fi
out=$(realpath -m "$1") options=("${@:2}")
((${#options[@]})) || options=(--portable)
source=$(dirname "$(readlink -f "$0")")/../..
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

DUNNAGE_WHEEL_OPTIONS=${options[*]} python3 -m pip wheel --no-deps --wheel-dir "$work" "$source"
name=$(basename "$work"/*.whl .whl) && name=${name/-py3-none/}
DESTDIR= "$source/ffi/install.sh" "${options[@]}" --no-build "$work/$name"
mkdir -p "$out"
tar -C "$work" --sort=name --owner=0 --group=0 -czf "$out/$name.tar.gz" "$name"
mv "$work"/*.whl "$out/"
echo "the wheel and $name.tar.gz are in $out"
