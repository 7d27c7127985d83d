#!/usr/bin/env bash
# `dunnage run --ipc` on the real driver.
. tests/checks/support/common.sh
. tests/checks/unmodified/ipc.sh
needs_gpu
check_ipc timeout 60
