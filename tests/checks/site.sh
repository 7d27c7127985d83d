#!/usr/bin/env bash
# site-check.sh on the stand-ins, as machines that have its hardware and as one that has none.
. tests/checks/support/common.sh
. tests/checks/support/mpi.sh
needs mpicc
script=$PWD/site-check.sh results=$DUNNAGE_SCRATCH/dunnage-site.txt
export -f launch
cd "$DUNNAGE_SCRATCH"

# site PROFILE [VARIABLE=VALUE]: the profile may use $rank.
site() {
    LD_LIBRARY_PATH=$SIM "$script" "$DUNNAGE_PREFIX" bash -c 'launch "$@"' - 4 \
        bash -c "rank=\$OMPI_COMM_WORLD_RANK; DUNNAGE_SIM_PROFILE=$1 ${2:-} exec \"\$@\"" - >log 2>&1
}

site 'fabric,host=$((rank / 2))' || fail "$(<log)"
expect "$results" 'rank 3: GDRCopy: right' 'two GPUs: right' 'send and receive: right' 'by fabric handles: right' 'are the same'
site 'devices=1,no_gdrcopy,host=$((rank / 2))' || fail "$(<log)"
expect "$results" 'GDRCopy: skipped: .*gdr' 'two GPUs: skipped' 'by fds: skipped' 'fabric handles: skipped: .*IMEX'
! site default DUNNAGE_SIM_FAULTS=ncclPutSignal=3 || fail "a failure is not reported"
expect "$results" 'failed: ncclPutSignal' '^FAILED'
