#!/usr/bin/env bash
# The heap with two processes on real GPUs, or on one. NCCL's own check confirms the offsets.
source tests/checks/support/common.sh
needs_gpu
[[ ${DUNNAGE_GPU_RANKS:-} = 1 ]] || skip "needs two NCCL ranks"
source tests/checks/support/mpi.sh
needs mpicc
log=$DUNNAGE_SCRATCH/log

for name in random misuse; do CC=mpicc build_c $name -O1 tests/checks/heap/$name.c; done
launch 2 "$DUNNAGE_SCRATCH/misuse"

export NCCL_CHECK_MODE=DEBUG_GLOBAL NCCL_DEBUG=WARN
# Policy 2 is ZERO, with which the copy engines rely on the offsets.
NCCL_CTA_POLICY=2 launch 2 "$DUNNAGE_SCRATCH/random" 2>&1 | tee "$log"
expect "$log" '^1000 buffers were right'
# NCCL also warns of each network that the machine lacks.
! grep -Ev 'ibvwrap|rma_socket' "$log" | grep WARN || fail "NCCL warned"
! launch 2 "$DUNNAGE_SCRATCH/random" skewed >"$log" 2>&1 || fail "a wrong offset went unseen"
expect "$log" 'user offset .* mismatch'
echo "NCCL's check was silent, and it catches a wrong offset"
