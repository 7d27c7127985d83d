#!/usr/bin/env bash
# `dunnage run --ipc` on the stand-ins, and what doctor says of MPI.
. tests/checks/support/common.sh
. tests/checks/unmodified/ipc.sh
unset LD_PRELOAD
check_ipc on_sim

# says PATTERN PROFILE PROGRAM OUTPUT: doctor's line, where the only MPI tool is that program, which prints that output.
says() {
    local tools line
    tools=$(mktemp -d -p "$DUNNAGE_SCRATCH")
    printf '#!/bin/sh\necho "%s"\n' "$4" >"$tools/$3" && chmod +x "$tools/$3"
    line=$(on_sim env PATH="$tools" DUNNAGE_SIM_PROFILE="$2" "$DUNNAGE_PREFIX/bin/dunnage" doctor | grep ^mpi)
    [[ $line =~ $1 ]] || fail "with $3, doctor says: $line"
}
ucx=$'#define HAVE_CUDA     1\n#define HAVE_CUDA_FABRIC 1\n#define HAVE_DECL_SYS_PIDFD_GETFD'
says 'no .*without its path for fd.*--ipc' default ucx_info "$ucx 0"
says 'yes .*by fds' default ucx_info "$ucx 1"
says 'yes .*by fabric' fabric ucx_info "$ucx 0"
says 'no .*own transport.*--ipc' default ompi_info mca:mpi:base:param:mpi_built_with_cuda_support:value:true
says 'no .*no CUDA-aware.*--ipc' default ompi_info mca:mpi:base:param:mpi_built_with_cuda_support:value:false

if command -v mpicc >/dev/null; then CC=mpicc build_c messages benches/mpi/messages.c; fi
