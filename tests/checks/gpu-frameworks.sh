#!/usr/bin/env bash
# The Python package's arrays and adapters with PyTorch and CuPy, and with cuda.core 1.2 and nccl4py if they are there.
. tests/checks/support/common.sh
. tests/checks/support/python.sh
needs_gpu
needs_module torch && needs_module cupy

for example in arrays torch_mempool cupy_allocator; do
    start "$example.py" timeout 120 python3 "examples/python/$example.py"
done
cases=(mempool unrecorded whole cupy arrays)
for optional in cuda_core:dunnage.cuda_core nccl4py:nccl.core; do
    if python3 -c "import ${optional#*:}" 2>/dev/null; then
        cases+=("${optional%:*}")
    else
        echo "${optional%:*}: left out, as ${optional#*:} cannot be imported"
    fi
done
for case in "${cases[@]}"; do
    DUNNAGE_POOL_LIMIT=2G start "$case" timeout 120 python3 tests/checks/gpu/adapters.py "$case"
done
finish
