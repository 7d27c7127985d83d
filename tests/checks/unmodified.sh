#!/usr/bin/env bash
# `dunnage run --zero-copy` on the stand-ins, with programs that know nothing of dunnage.
# UNMODIFIED_SEEDS lists the random programs to run.
. tests/checks/support/common.sh
. tests/checks/support/mpi.sh
needs mpicc
unset LD_PRELOAD RANK NCCL_GRAPH_REGISTER
from=tests/checks/unmodified out=$DUNNAGE_SCRATCH log=$DUNNAGE_SCRATCH/log hooks=$DUNNAGE_PREFIX/lib/libdunnage_hooks.so
dunnage=$DUNNAGE_PREFIX/bin/dunnage
run=("$dunnage" run --zero-copy)
export LD_LIBRARY_PATH=$SIM

# quietly COMMAND...: it succeeds and prints nothing.
quietly() { timeout 120 "$@" >"$log" 2>&1 && [[ ! -s $log ]] || { cat "$log" && fail "$*"; }; }
# refuses PATTERN COMMAND...
refuses() { if timeout 120 "${@:2}" >"$log" 2>&1; then fail "${*:2} succeeds"; else expect "$log" "$1"; fi; }

build_c allocations $from/allocations.c
quietly "$out/allocations"
quietly "${run[@]}" -- "$out/allocations"
quietly env DUNNAGE_POOL_LIMIT=8M "${run[@]}" --report "$out/limited" -- "$out/allocations"
expect "$out/limited" 'NCCL was never seen' 'cudaMallocPitch</td><td>served' 'reached DUNNAGE_POOL_LIMIT' 'not a primary one'
quietly env DUNNAGE_SIM_PROFILE=peers=off "${run[@]}" --report "$out/apart" -- "$out/allocations"
expect "$out/apart" 'cannot reach this one'
build_c sanitized "${SANITIZE[@]}" $from/allocations.c
quietly env LD_PRELOAD="$(cc -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 "${run[@]}" -- "$out/sanitized"
quietly env DUNNAGE_SIM_PROFILE=no_fabric DUNNAGE_ZERO_COPY=' Yes' DUNNAGE_REPORT="$out/By Hand.html" RANK=7 \
    LD_PRELOAD="$hooks" "$out/allocations"
expect "$out/By Hand.7.html" 'allocations, rank 7' 'cudaMalloc</td><td>served'
quietly env DUNNAGE_ZERO_COPY=off DUNNAGE_REPORT="$out/off" LD_PRELOAD="$hooks" "$out/allocations"
[[ ! -e $out/off ]] || fail "the setting cannot be switched off"

[[ $("${run[@]}" printenv NCCL_GRAPH_REGISTER) == 0 ]] || fail "a static NCCL would register served memory in captures"
refuses 'DUNNAGE_ZERO_COPY is "maybe"' env DUNNAGE_ZERO_COPY=maybe LD_PRELOAD="$hooks" "$out/allocations"
refuses 'Add that flag' "$dunnage" run --report "$out/page" -- true
refuses 'cannot write the report' "${run[@]}" --report "$out/missing/page" -- true
refuses 'cannot write the report' "${run[@]}" --report "$out" -- true
cp "$hooks" "$out/"
refuses 'Keep libdunnage_adopt.so beside' "${run[@]}" --library "$out/libdunnage_hooks.so" -- "$out/allocations"

build_c libnccl_like.so -shared -fPIC -DLIBRARY $from/observed.c
build_c observed $from/observed.c
timeout 120 "${run[@]}" --report "$out/page.html" -- "$out/observed" covered "$out/libnccl_like.so" 2>"$log" ||
    { cat "$log" && fail observed; }
expect "$log" '^dunnage: ncclAllGather fails: .*cuMemMap'
expect "$out"/page.[01].html 'ncclAllGather</td><td>staged</td><td class="n">20</td><td class="n">40.MiB</td><td>it is managed' \
    'passed through</td><td class="n">2<' "NCCL's own"
DUNNAGE_SIM_PROFILE=nccl=2.22.3 timeout 120 "${run[@]}" -- "$out/observed" alone 2>"$log"
expect "$log" 'NCCL 2.22.3 is left alone'
DUNNAGE_SIM_PROFILE=nccl=2.33.1 timeout 120 "${run[@]}" -- "$out/observed" refused 2>"$log"
expect "$log" 'NCCL 2.33.1 is newer'

# A program that links dunnage keeps its own registrations, and gets its memory back.
CC=mpicc build_c library -O1 examples/mpi/library.c
LD_LIBRARY_PATH=$SIM:$DUNNAGE_PREFIX/lib launch 4 "${run[@]}" --report "$out/linked" -- "$out/library" >"$log"
expect "$log" "${WHOLE_LIFE[@]}"
expect "$out/linked.0" 'passed through'

CC=mpicc build_c corners $from/corners.c
launch 2 "$out/corners" || fail "corners without the flag"
launch 2 "${run[@]}" -- "$out/corners" || fail corners

# The simulator ends a rank with an error for whatever would hang or go wrong on hardware.
CC=mpicc build_c random -O1 $from/random.c
profiles=(default nccl_blocking=off,polls=3 fabric,devices=4 nccl=2.28.9,addresses=falling nccl_local_register=off)
for seed in ${UNMODIFIED_SEEDS:-0 1 2 3 4}; do
    export DUNNAGE_SIM_PROFILE=${profiles[seed % 5]}
    launch 4 "$out/random" "$seed" 40 | sort >"$out/without" || fail "seed $seed without the flag"
    launch 4 "${run[@]}" -- "$out/random" "$seed" 40 | sort >"$out/with" || fail "seed $seed"
    expect "$out/with" '^rank 3: '
    diff "$out/without" "$out/with" || fail "seed $seed gives other results with the flag"
    # The flag switches NCCL's own registration in captures off, unless the environment says otherwise.
    NCCL_GRAPH_REGISTER=$((seed % 5 < 3)) launch 4 "${run[@]}" --report "$out/random$seed.html" -- "$out/random" "$seed" 40 daring >"$log" ||
        fail "daring seed $seed"
done
cat "$out"/random*.{0,1,2,3}.html >"$log"
expect "$log" 'served from a pool' 'another allocator' 'passed through' 'is managed' 'cudaMallocAsync' 'is host memory' \
    'several physical handles' 'without the handle types' 'record of earlier memory' 'NCCL_LOCAL_REGISTER'
DUNNAGE_SIM_PROFILE=nccl_local_register=off NCCL_GRAPH_REGISTER=1 launch 4 "${run[@]}" -- "$out/random" 1 40 >"$log" 2>&1 &&
    fail "captures are taken although their records cannot be asked about"
expect "$log" 'or set NCCL_GRAPH_REGISTER=0'
# Without the flag, the daring program does hang.
DUNNAGE_SIM_PROFILE=default launch 4 "$out/random" 1 40 daring >"$log" 2>&1 && fail "the daring program needs no flag"
expect "$log" 'registered on one side only'
