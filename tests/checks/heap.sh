#!/usr/bin/env bash
# The heap in C, C++ and Fortran, and dunnage_nvshmem.h with a mock of NVSHMEM, on the stand-ins.
source tests/checks/support/common.sh
source tests/checks/support/mpi.sh
needs mpicc && needs mpifort && needs "${FC:-gfortran}"

for name in random three_ways misuse late; do
    CC=mpicc build_c $name -O1 -Itests/checks/heap/nvshmem tests/checks/heap/$name.c
done
CC=mpicc build_c bench -Itests/checks/heap benches/heap_mpi.c
build_cpp owners tests/checks/heap/owners.cpp
FC=mpifort build_fortran module "$DUNNAGE_PREFIX/include/dunnage_mpi.f90" tests/checks/heap/module.f90
export LD_LIBRARY_PATH=$SIM:$LD_LIBRARY_PATH
log=$DUNNAGE_SCRATCH/log

# run RANKS PROGRAM ARGUMENTS...
run() { launch "$1" "$DUNNAGE_SCRATCH/$2" "${@:3}" >"$log" 2>&1 || { cat "$log" && fail "$2"; }; }

"$DUNNAGE_SCRATCH/owners"
run 3 module
run 3 misuse
run 2 late
run 2 bench
expect "$log" 'withheld'
run 2 random
expect "$log" '^1000 buffers were right'
! launch 2 "$DUNNAGE_SCRATCH/random" skewed >"$log" 2>&1 || fail "a wrong offset went unseen"

# Where fabric works a pool's memory has both handle types, and NVSHMEM takes only its own.
run 3 three_ways
DUNNAGE_SIM_PROFILE=fabric run 3 three_ways
DUNNAGE_SIM_PROFILE=fabric NVSHMEM_CUMEM_HANDLE_TYPE=FABRIC run 3 three_ways
expect "$log" '^every byte was right three ways'
