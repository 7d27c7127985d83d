#!/usr/bin/env bash
# Each release's own programs, built with its own headers and Fortran module, on today's library.
# An archive in released/ is never changed. `git archive` made it, of the commit that it is named for.
. tests/checks/support/common.sh
needs cargo
needs "${FC:-gfortran}"
root=$PWD
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR CARGO_PROFILE_DEV_DEBUG=line-tables-only CARGO_INCREMENTAL=0

for archive in "$root"/tests/checks/released/*.tar.gz; do
    cd "$(mktemp -d -p "$DUNNAGE_SCRATCH")"
    tar -xf "$archive"
    INCLUDES=(-Iffi/include -I"$SIM/include" -Iffi/checks/support)
    "${FC:-gfortran}" -c ffi/fortran/dunnage.f90 -o module.o
    for source in {examples,ffi/checks}/*/*.{c,cpp,f90}; do
        case $source in
            *.c) build_c old "$source" ;;
            *.cpp) build_cpp old "$source" ;;
            *.f90) "${FC:-gfortran}" module.o "$source" "${LIBRARIES[@]}" -o "$DUNNAGE_SCRATCH/old" ;;
        esac
        on_sim "$DUNNAGE_SCRATCH/old" || fail "$source of ${archive##*/}"
    done

    cp "$root/Cargo.lock" .
    cat >Cargo.toml <<END
[package]
name = "released"
edition = "2024"

[[bin]]
name = "released"
path = "ffi/checks/consumer/main.rs"

[dependencies]
dunnage = { path = "$root", default-features = false, features = ["cudarc"] }
cudarc = { version = "0.19", default-features = false, features = ["driver", "dynamic-loading", "cuda-13000"] }
END
    cargo build -q
    DUNNAGE_POOL_LIMIT=64M on_sim "$CARGO_TARGET_DIR/debug/released" || fail "the Rust program of ${archive##*/}"
done
