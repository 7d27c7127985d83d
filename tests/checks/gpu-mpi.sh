#!/usr/bin/env bash
# The MPI examples and the groups' C interface, with processes on real GPUs, or on one. NCCL's log confirms the routes.
source tests/checks/support/common.sh
needs_gpu
[[ ${DUNNAGE_GPU_RANKS:-} = 1 ]] || skip "needs two NCCL ranks"
source tests/checks/support/mpi.sh

[[ -n ${DUNNAGE_PREBUILT:-} ]] || build_mpi_programs

# The address of a route's workspace on rank 0. Released addresses are not reused, so it names that route alone.
workspace() { sed -n "s/^route $1: right.*workspace //p" "$out" | tr A-F a-f; }
# confirm WHAT PATTERN: shows the first line of rank 0's NCCL log that matches.
confirm() { echo "  $1: $(grep -E -m 1 -o "$2.*" "$log.0" || true)" | grep ': .' || fail "NCCL's log does not show $1"; }

# run RANKS EXAMPLE: every rank must have used zero copy, and have failed to register nothing.
run() {
    out=$DUNNAGE_SCRATCH/$2.$1.out log=$DUNNAGE_SCRATCH/$2.$1.nccl
    NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=REG,ALLOC launch "$1" \
        bash -c 'NCCL_DEBUG_FILE=$1.$OMPI_COMM_WORLD_RANK exec "$0"' "$PROGRAMS/$2" "$log" >"$out" 2>&1 ||
        { cat "$out" && grep -h WARN "$log".* || true; fail "$2 on $1 ranks"; }
    echo "$2 on $1 ranks:" && grep -v starting "$out" | sed 's/^/  /'
    for ((rank = 0; rank < $1; rank++)); do expect "$log.$rank" 'IPC (register|reuse) buffer'; done
    ! grep -h 'failed to IPC register' "$log".* || fail "NCCL could not register a buffer"
}

run 2 library
expect "$out" "${WHOLE_LIFE[@]}"
confirm "zero copy" "IPC (register|reuse) buffer .*baseAddr $(sed -n 's/^shift: right, field //p' "$out") "
launch 2 "$PROGRAMS/ranks"

run 4 autotune
expect "$out" "${EVERY_GRID[@]}"
confirm "the windows" "Inserted window"

run 4 halo
expect "$out" "${EVERY_ROUTE[@]}"
for route in nccl window; do
    confirm "zero copy by $route" "IPC (register|reuse) buffer .*baseAddr $(workspace $route) "
done
confirm "the window" "Inserted window"
