#!/usr/bin/env bash
# The MPI example, on the stand-ins.
source ffi/checks/support/common.sh
source ffi/checks/transfer/mpi.sh
exchange_over_mpi on_sim
