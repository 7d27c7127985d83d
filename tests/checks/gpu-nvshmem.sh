#!/usr/bin/env bash
# One buffer written by an NCCL put, a direct copy and NVSHMEM. It takes NVSHMEM from NVSHMEM_HOME, or from its wheel.
source tests/checks/support/common.sh
needs_gpu
[[ ${DUNNAGE_GPU_RANKS:-} = 1 ]] || skip "needs two NCCL ranks"
source tests/checks/support/mpi.sh
needs mpicxx && needs nvcc

home=${NVSHMEM_HOME:-$(python3 -c 'import nvidia.nvshmem as it; print(*it.__path__)' 2>/dev/null || true)}
[[ -f $home/include/nvshmem_host.h ]] || skip "needs a GPU with NVSHMEM"
toolkit=$(dirname "$(dirname "$(readlink -f "$(command -v nvcc)")")")
export LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$home/lib

# NVSHMEM's headers are C++, and need the toolkit's.
mpicxx -O1 -DOMPI_SKIP_MPICXX -I"$toolkit/include" -I"$toolkit/include/cccl" -I"$home/include" "${INCLUDES[@]}" \
    -x c++ tests/checks/heap/three_ways.c -L"$home/lib" -l:libnvshmem_host.so.3 "${LIBRARIES[@]}" -o "$DUNNAGE_SCRATCH/three_ways"
export NVSHMEM_REMOTE_TRANSPORT=none NVSHMEM_DISABLE_NCCL=1
launch 2 "$DUNNAGE_SCRATCH/three_ways"
NVSHMEM_CUMEM_GRANULARITY=2097152 launch 2 "$DUNNAGE_SCRATCH/three_ways"
