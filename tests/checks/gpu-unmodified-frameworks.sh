#!/usr/bin/env bash
# PyTorch, CuPy and JAX on two ranks give the same results with and without `dunnage run --zero-copy`.
# They bring their own NCCL. If that cannot put two ranks on this machine, name one that can in LD_PRELOAD.
. tests/checks/support/common.sh
needs_gpu
[[ ${DUNNAGE_GPU_RANKS:-} = 1 ]] || skip "needs two NCCL ranks"
needs python3
program=tests/checks/unmodified/frameworks.py out=$DUNNAGE_SCRATCH
export MASTER_ADDR=127.0.0.1 XLA_PYTHON_CLIENT_MEM_FRACTION=0.05 NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=REG

# two_ranks FRAMEWORK PORT PREFIX...
two_ranks() {
    if [[ $1 == torch ]]; then
        timeout -k 5 100 "${@:3}" python3 -m torch.distributed.run --nproc-per-node 2 --master-port "$2" $program torch
    else
        RANK=0 MASTER_PORT=$2 timeout -k 5 100 "${@:3}" python3 $program "$1" &
        RANK=1 MASTER_PORT=$2 timeout -k 5 100 "${@:3}" python3 $program "$1" && wait $!
    fi
}

# compare NAME FRAMEWORK PORT
compare() {
    local log=$out/$1 status=0
    NCCL_DEBUG=WARN two_ranks "$2" "$3" >"$log.without" 2>&1 &
    NCCL_DEBUG_FILE=$log.nccl.%p two_ranks "$2" $(($3 + 1)) \
        "$DUNNAGE_PREFIX/bin/dunnage" run --zero-copy --report "$log.html" -- >"$log.with" 2>&1 || status=1
    wait $! && ((status == 0)) || { tail -n 40 "$log".with* && fail "$1"; }
    results() { grep -o 'result [01] .*' "$1" | sort; }
    [[ -n $(results "$log.with") && $(results "$log.with") == "$(results "$log.without")" ]] || fail "$1 gives other results"
    grep -q 'IPC register buffer' "$log".nccl.* && grep -q '<td>registered' "$log.1.html" || fail "$1 has no zero copy"
    echo "$1: $(results "$log.with" | wc -l) results are the same, with zero copy"
}

has() { python3 -c "import importlib.util as u; assert u.find_spec('$1')" 2>/dev/null; }
jobs=()
if has torch; then
    compare torch torch 29610 & jobs+=($!)
    PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True compare expandable torch 29620 & jobs+=($!)
fi
if has cupy; then compare cupy cupy 29630 & jobs+=($!); fi
if has jax; then compare jax jax 29640 & jobs+=($!); fi
((${#jobs[@]})) || skip "needs PyTorch, CuPy or JAX"
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
exit $status
