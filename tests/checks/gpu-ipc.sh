#!/usr/bin/env bash
# `dunnage run --ipc` on the real driver, and PyTorch's tensor sharing, which rests on it.
. tests/checks/support/common.sh
. tests/checks/unmodified/ipc.sh
needs_gpu
check_ipc timeout 60

if python3 -c 'import importlib.util as u; assert u.find_spec("torch")' 2>/dev/null; then
    timeout -k 5 60 "$DUNNAGE_PREFIX/bin/dunnage" run --zero-copy -- python3 tests/checks/unmodified/sharing.py
fi
