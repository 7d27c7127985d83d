#!/usr/bin/env bash
# The MPI example, on a GPU.
source ffi/checks/support/common.sh
source ffi/checks/transfer/mpi.sh
needs_gpu
exchange_over_mpi timeout 60
