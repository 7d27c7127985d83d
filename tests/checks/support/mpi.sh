# Sourced by the MPI checks, after common.sh.
needs mpirun
PROGRAMS=${DUNNAGE_PREBUILT:-$DUNNAGE_SCRATCH}

build_mpi_programs() {
    needs mpicc && needs mpifort && needs "${FC:-gfortran}"
    CC=mpicc build_c autotune -O1 examples/mpi/autotune.c
    CC=mpicc build_c library -O1 examples/mpi/library.c
    CC=mpicc build_c ranks tests/checks/support/ranks.c
    # With its run-time library inside, the program runs where there is no Fortran compiler.
    FC=mpifort build_fortran halo -O1 -static-libgfortran -Wl,--as-needed \
        "$DUNNAGE_PREFIX/include/dunnage_mpi.f90" examples/mpi/halo.f90
}

# launch RANKS PROGRAM...: runs it on this machine alone, over shared memory and loopback.
launch() {
    timeout -k 5 120 mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader \
        --mca btl_vader_single_copy_mechanism none --mca oob_tcp_if_include lo -np "$@" </dev/null
}

# expect FILE PATTERN...: each pattern is on some line of the file.
expect() {
    local pattern
    for pattern in "${@:2}"; do
        grep -Eq "$pattern" "$1" || { tail -n 40 "$1" >&2 && fail "no line matches '$pattern'"; }
    done
}

EVERY_ROUTE=('^route nccl: right' '^route window: right' '^route put: right')
EVERY_GRID=('^grid '{'1 x 4','2 x 2','4 x 1'}', route '{send,alltoall,put,direct}': right' '^best: ')
WHOLE_LIFE=('^after autotuning: holds only its live buffers' '^shift: right' '^the pool went with its last buffer')
