#!/usr/bin/env bash
# The Python package on the stand-ins: its tests in one process, and on two ranks.
. tests/checks/support/common.sh
. tests/checks/support/python.sh
. tests/checks/support/mpi.sh
needs c++ && needs_module numpy && needs_module mpi4py

c++ -std=c++17 "${WARNINGS[@]}" -shared -fPIC -Wl,-soname,libc10_cuda.so tests/python/fakes/c10.cpp \
    -o "$DUNNAGE_SCRATCH/libc10_cuda.so"
export LD_LIBRARY_PATH=$SIM:$DUNNAGE_SCRATCH:$LD_LIBRARY_PATH PYTHONPATH=tests/python:tests/python/fakes:$PYTHONPATH
DUNNAGE_SIM_PROFILE=devices=2 timeout 120 python3 -m unittest discover --start-directory tests/python
launch 2 python3 tests/python/ranks.py
