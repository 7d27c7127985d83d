#!/usr/bin/env bash
# A new crate outside the checkout that depends on dunnage by git URL, with two of cudarc's CUDA versions; then
# cargo package and cargo install. The checkout's target folder and lock file save rebuilding other dependencies.
. tests/checks/support/common.sh
needs cargo
needs git
unset CUDARC_CUDA_VERSION
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR CARGO_PROFILE_DEV_DEBUG=line-tables-only CARGO_INCREMENTAL=0

mkdir -p "$DUNNAGE_SCRATCH"/{origin,consumer/src}
git ls-files -z | tar --null --ignore-failed-read -T - -cf - | tar -C "$DUNNAGE_SCRATCH/origin" -xf -
cp tests/checks/consumer/main.rs "$DUNNAGE_SCRATCH/consumer/src/"
cp Cargo.lock "$DUNNAGE_SCRATCH/consumer/"
cd "$DUNNAGE_SCRATCH/origin"
git init -q
git add -A
git -c user.name=check -c user.email=check@example.com -c commit.gpgsign=false commit -qm "The working tree"

cd ../consumer
for version in 12040 13000; do
    cat >Cargo.toml <<END
[package]
name = "consumer"
edition = "2024"

[dependencies]
dunnage = { git = "file://$DUNNAGE_SCRATCH/origin", default-features = false, features = ["cudarc"] }
cudarc = { version = "0.19", default-features = false, features = ["driver", "dynamic-loading", "cuda-$version"] }
END
    cargo build -q
    DUNNAGE_POOL_LIMIT=64M on_sim "$CARGO_TARGET_DIR/debug/consumer" | grep -x 'freed at exit'
done

cd ../origin
cargo package -q --no-verify -p dunnage --target-dir ../packaged
cd ../packaged
tar -xf package/dunnage-*.crate
cargo install -q --locked --debug --path dunnage-* --root installed
on_sim installed/bin/dunnage doctor --require vmm,nccl,gdrcopy
! find dunnage-* -name '*.sh' -o -name ffi -o -name tests | grep . || fail "those cannot work from the packaged crate"
for command in 'run -- true' paths; do
    [[ $(installed/bin/dunnage $command 2>&1) == *'pip install .'* ]] || fail "dunnage $command does not say how to get the rest"
done
