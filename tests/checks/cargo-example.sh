#!/usr/bin/env bash
# The Rust example with its own NCCL bindings, on the stand-ins.
. tests/checks/support/common.sh
needs cargo
! grep -n 'dunnage::sys' examples/exchange.rs || fail "the example to copy uses the hidden interface"
cargo build -q --all-features --example exchange
[[ $(on_sim "${CARGO_TARGET_DIR:-target}/debug/examples/exchange" | sort | xargs) == 'rank 0: right rank 1: right' ]]
