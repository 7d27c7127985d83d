#!/usr/bin/env bash
# Copies and fences from Fortran.
source ffi/checks/support/common.sh
needs "${FC:-gfortran}"
build_fortran copies ffi/checks/transfer/copies.f90
on_sim "$DUNNAGE_SCRATCH/copies"
