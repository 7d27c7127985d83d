#!/usr/bin/env bash
# The wheel, in a new virtual environment outside the checkout with no cargo on the path, and the tarball of the same tree.
# They hold the dev profile, which is already built. Set DUNNAGE_WHEEL_OPTIONS=--portable to check a release's.
. tests/checks/support/common.sh
for tool in cargo cmake gfortran pkg-config python3; do needs "$tool"; done
python3 -c 'import hatchling' 2>/dev/null || skip "needs the Python package hatchling"

read -ra options <<<"${DUNNAGE_WHEEL_OPTIONS:---debug}"
# To pip, 0 switches the isolation off.
PIP_NO_BUILD_ISOLATION=0 ffi/packaging/dist.sh "$DUNNAGE_SCRATCH/dist" "${options[@]}"
cp -r examples "$DUNNAGE_SCRATCH"
cd "$DUNNAGE_SCRATCH"
[[ ${options[*]} != *--portable* ]] || ls dist/*manylinux_2_28_*.whl
python3 -m venv --without-pip venv
python3 -m pip --python venv/bin/python install -q --no-index dist/*.whl
tar -xf dist/*.tar.gz

mkdir tools
for tool in as cc c++ cmake gfortran grep ld make pkg-config sh timeout uname; do ln -s "$(command -v $tool)" tools/; done
unset DUNNAGE_PREFIX LD_LIBRARY_PATH PYTHONPATH
PATH=$PWD/venv/bin:$PWD/tools

LD_LIBRARY_PATH=$(dunnage paths sim) && export LD_LIBRARY_PATH
[[ $LD_LIBRARY_PATH = "$PWD"/venv/* ]] || fail "the stand-ins are in $LD_LIBRARY_PATH"
dunnage doctor --require vmm,nccl,gdrcopy
dunnage run -- dunnage doctor --require hooks
[[ $(dunnage run -- grep SigIgn /proc/self/status) = "$(dunnage-*/bin/dunnage run -- grep SigIgn /proc/self/status)" ]] ||
    fail "the program inherits Python's signals"
python examples/python/arrays.py | grep '^20 arrays took'
PYTHONPATH=$(echo dunnage-*/share/dunnage/python) python -S examples/python/arrays.py | grep '^20 arrays took'

cmake -S examples -B build -DCMAKE_PREFIX_PATH="$(dunnage paths prefix)" -DWITHOUT_GPU=ON
cmake --build build
read -ra flags <<<"$(PKG_CONFIG_PATH=$(dunnage paths pkgconfig) pkg-config --cflags --libs dunnage dunnage-sim)"
cc examples/c/workspace.c "${flags[@]}" -Wl,-rpath,"$(dunnage paths lib)" -o pkg_c
for program in ./pkg_c build/workspace_{c,cpp,fortran} 'dunnage run --zero-copy -- ./pkg_c'; do
    timeout 60 $program | grep -x '20 buffers took 1 registration(s)' || fail "$program"
done
