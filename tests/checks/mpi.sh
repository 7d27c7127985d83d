#!/usr/bin/env bash
# The MPI examples and the groups' C interface, with four ranks on the stand-ins.
source tests/checks/support/common.sh
source tests/checks/support/mpi.sh

[[ -n ${DUNNAGE_PREBUILT:-} ]] || build_mpi_programs
export LD_LIBRARY_PATH=$SIM:$LD_LIBRARY_PATH
log=$DUNNAGE_SCRATCH/log

# run PROFILE PROGRAM: the profile may use $rank.
run() {
    launch 4 bash -c "rank=\$OMPI_COMM_WORLD_RANK; DUNNAGE_SIM_PROFILE=$1 exec \"\$0\"" "$PROGRAMS/$2" >"$log" 2>&1 ||
        { cat "$log" && fail "$2 on '$1'"; }
}

run default autotune
expect "$log" 'share by fd' "${EVERY_GRID[@]}"
run default halo
expect "$log" "${EVERY_ROUTE[@]}"
run default library
expect "$log" "${WHOLE_LIFE[@]}"
run default ranks
expect "$log" '^all ranks: rank 3 failed: out of memory'

# Two nodes: in one fabric domain every peer is reached, and without fabric all ranks learn that some are not.
run 'fabric,host=$((rank / 2))' autotune
expect "$log" 'share by fabric' "${EVERY_GRID[@]}"
run 'host=$((rank / 2))' autotune
expect "$log" '^grid 2 x 2, route '{'send: right','put: closed: .*NVLink domain','direct: closed: rank 0 cannot map'}
run 'nccl_windows=off,host=$((rank / 2))' halo
expect "$log" '^route nccl: right' '^route window: not available' '^route put: not available: rank 0 cannot map'
