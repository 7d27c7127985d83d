#!/usr/bin/env bash
# Builds libdunnage and installs it as a tree that can be moved.
set -euo pipefail

usage() {
    cat <<'END'
usage: [DESTDIR=STAGE] ffi/install.sh [--debug] [--no-build] [--portable] [--target TRIPLE] PREFIX
  --debug      install cargo's dev profile, which builds quickly and runs slowly
  --no-build   install what an earlier run has built, as after building without root
  --portable   ask for no glibc above 2.28; needs `pip install cargo-zigbuild ziglang`
  --target     cross-compile; LD, OBJCOPY, AR and NM name that target's tools, by default as Debian does
END
}

profile=installed build=yes portable= target= prefix=
while (($#)); do
    case $1 in
    --debug) profile=debug ;;
    --no-build) build= ;;
    --portable) portable=yes ;;
    --target) target=${2:?--target needs a triple}; shift ;;
    -h | --help) usage; exit ;;
    -*) usage >&2; exit 2 ;;
    *) [[ -z $prefix ]] || { usage >&2; exit 2; }; prefix=$1 ;;
    esac
    shift
done
[[ -n $prefix ]] || { usage >&2; exit 2; }

[[ $prefix = /* ]] || prefix=$PWD/$prefix
root=${DESTDIR:-}$prefix
[[ $root = /* ]] || root=$PWD/$root
[[ ${CARGO_TARGET_DIR:-/} = /* ]] || export CARGO_TARGET_DIR=$PWD/$CARGO_TARGET_DIR
cd "$(dirname "$(readlink -f "$0")")/.."
umask 022

version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml | head -n 1)
major=${version%%.*}
built=${CARGO_TARGET_DIR:-$PWD/target}
packages=(dunnage dunnage-c dunnage-hooks dunnage-adopt dunnage-python dunnage-sim-{cuda,nccl,gdrcopy})
[[ -z $portable ]] || target=${target:-$(uname -m)-unknown-linux-gnu}
tools=
[[ -z $target || ${target%%-*} = "$(uname -m)" ]] || tools=${target/-unknown/}-

if [[ -n $build ]]; then
    if ! command -v cargo >/dev/null; then
        echo "install.sh: building dunnage needs cargo. Install Rust, or use a wheel or tarball that is already built." >&2
        exit 1
    fi
    cargo "${portable:+zig}build" --locked --profile "${profile/debug/dev}" --target-dir "$built" \
        ${target:+--target "$target${portable:+.2.28}"} "${packages[@]/#/--package=}"
fi
built+=/${target:+$target/}$profile
for file in dunnage libdunnage_c.a libdunnage_{c,hooks,adopt,python,sim_{cuda,nccl,gdrcopy}}.so; do
    [[ -f $built/$file ]] && continue
    echo "install.sh: $built/$file has not been built. Run with the same options but without --no-build first." >&2
    exit 1
done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

put() { install -D -m "$1" "$2" "$root/$3"; }
link() { ln -sfn "$1" "$root/$2"; }
fill() {
    sed "s/@VERSION@/$version/g; s/@MAJOR@/$major/g" "ffi/packaging/$1" >"$work/$1"
    put 644 "$work/$1" "$2/$1"
}

put 755 "$built/dunnage" bin/dunnage
for file in ffi/include/* ffi/fortran/*.f90; do
    put 644 "$file" "include/${file##*/}"
done

put 755 "$built/libdunnage_c.so" "lib/libdunnage.so.$version"
link "libdunnage.so.$version" "lib/libdunnage.so.$major"
link "libdunnage.so.$major" lib/libdunnage.so
put 755 "$built/libdunnage_hooks.so" lib/libdunnage_hooks.so
put 755 "$built/libdunnage_adopt.so" lib/libdunnage_adopt.so

# Cargo's archive exposes all of Rust's runtime, which would clash with any other Rust library in the program.
# So it becomes one object, of what the exported functions reach, in which only those are global.
"${NM:-${tools}nm}" -D --defined-only "$built/libdunnage_c.so" | awk '$3 ~ /^dunnage_/ { print $3 }' >"$work/exports"
mapfile -t exports <"$work/exports"
"${LD:-${tools}ld}" -r -S --gc-sections --force-group-allocation "${exports[@]/#/--undefined=}" \
    "$built/libdunnage_c.a" -o "$work/dunnage.o"
"${OBJCOPY:-${tools}objcopy}" --keep-global-symbols="$work/exports" -R .llvmbc -R .llvmcmd -R .llvm_addrsig "$work/dunnage.o"
"${AR:-${tools}ar}" crsD "$work/libdunnage.a" "$work/dunnage.o"
put 644 "$work/libdunnage.a" lib/libdunnage.a

for pair in cuda:libcuda.so.1 nccl:libnccl.so.2 gdrcopy:libgdrapi.so.2; do
    name=${pair#*:}
    put 755 "$built/libdunnage_sim_${pair%:*}.so" "lib/dunnage/sim/$name"
    link "$name" "lib/dunnage/sim/${name%.*}"
done
for file in ffi/sim/include/*; do
    put 644 "$file" "lib/dunnage/sim/include/${file##*/}"
done

put 755 "$built/libdunnage_python.so" lib/dunnage/libdunnage_python.so
for file in ffi/python/dunnage/{*.py,py.typed}; do
    put 644 "$file" "share/dunnage/python/dunnage/${file##*/}"
done

fill dunnage.pc lib/pkgconfig
fill dunnage-sim.pc lib/pkgconfig
fill dunnageConfig.cmake lib/cmake/dunnage
fill dunnageConfigVersion.cmake lib/cmake/dunnage
for file in LICENSE-*; do
    put 644 "$file" "share/doc/dunnage/$file"
done
echo "installed dunnage $version in $root"
