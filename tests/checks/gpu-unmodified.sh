#!/usr/bin/env bash
# `dunnage run --zero-copy` on a GPU: allocations, random MPI programs, and each kind of memory against each other.
. tests/checks/support/common.sh
needs_gpu
[[ ${DUNNAGE_GPU_RANKS:-} = 1 ]] || skip "needs two NCCL ranks"
. tests/checks/support/mpi.sh
needs mpicc && needs nvcc
unset LD_PRELOAD RANK
from=tests/checks/unmodified out=$DUNNAGE_SCRATCH log=$DUNNAGE_SCRATCH/log
run=("$DUNNAGE_PREFIX/bin/dunnage" run --zero-copy)
export SCALE=8

# It fills the device.
build_c allocations $from/allocations.c
timeout 60 "$out/allocations"
timeout 60 "${run[@]}" -- "$out/allocations"

CC=mpicc build_c corners $from/corners.c
launch 2 "${run[@]}" -- "$out/corners"

CC=mpicc build_c random -O1 $from/random.c
launch 2 "$out/random" 1 40 | sort >"$out/without"
launch 2 "${run[@]}" -- "$out/random" 1 40 | sort | diff "$out/without" - || fail "the flag changes the results"
NCCL_GRAPH_REGISTER=1 NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=REG launch 4 "${run[@]}" -- "$out/random" 2 40 daring >"$log"
expect "$log" 'IPC register buffer' '^rank 3: '

# NCCL's own header is needed for a non-blocking communicator.
for runtime in static shared; do
    nvcc -ccbin mpicxx -cudart $runtime $from/runtime.cu -L"$SIM" -lnccl -lcuda -o "$out/$runtime" ||
        skip "needs a GPU host with nccl.h on its include path"
done
launch 2 "${run[@]}" --report "$out/static.html" -- "$out/static"
launch 2 "${run[@]}" --report "$out/shared.html" -- "$out/shared" non-blocking
for page in "$out"/{static,shared}.{0,1}.html; do
    expect "$page" 'served from a pool' 'is managed' 'cudaMallocAsync' '__device__ variable' 'is host memory'
done
