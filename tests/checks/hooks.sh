#!/usr/bin/env bash
# The preloaded library and `dunnage run`, on the stand-ins.
. tests/checks/support/common.sh
. tests/checks/hooks/interface.sh
unset LD_PRELOAD
from=tests/checks/hooks out=$DUNNAGE_SCRATCH hooks=$DUNNAGE_PREFIX/lib/libdunnage_hooks.so
run=("$DUNNAGE_PREFIX/bin/dunnage" run --)

check_interface "$hooks" env

status=0
"${run[@]}" sh -c 'exit 7' || status=$?
((status == 7)) || fail "dunnage run gave status $status"
[[ $(LD_PRELOAD=libm.so.6 "${run[@]}" "${run[@]}" printenv LD_PRELOAD) == "$(realpath "$hooks"):libm.so.6" ]] ||
    fail "dunnage run must add its library once, and keep others"
[[ $("${run[@]}" no-such-program 2>&1) == *'cannot run no-such-program'* ]] || fail "a missing program is not named"
on_sim "${run[@]}" "$DUNNAGE_PREFIX/bin/dunnage" doctor --require hooks >/dev/null || fail "doctor finds no hooks"
# A preloaded NCCL ends up behind the hooks. Where it comes first, the self-test says what is lost.
on_sim env LD_PRELOAD="$SIM/libnccl.so.2" "${run[@]}" "$DUNNAGE_PREFIX/bin/dunnage" doctor --require hooks >/dev/null ||
    fail "dunnage run leaves a preloaded NCCL ahead of the hooks"
[[ $(on_sim env LD_PRELOAD="$SIM/libnccl.so.2:$hooks" "$DUNNAGE_PREFIX/bin/dunnage" doctor) == *'misses ncclComm'* ]] ||
    fail "the self-test does not notice that NCCL's hooks are lost"
on_sim "$DUNNAGE_PREFIX/bin/dunnage" doctor | grep -q 'hooks  *no .*dunnage run' || fail "doctor gives no remedy"

build_c plugin.so -shared -fPIC $from/plugin.c
build_c frees $from/frees.c
on_sim "$out/frees" none "$out/plugin.so"
on_sim "${run[@]}" "$out/frees" preload "$out/plugin.so"
# The driver first, and a static copy of dunnage.
build_c static $from/frees.c -L"$SIM" -lcuda "$DUNNAGE_PREFIX/lib/libdunnage.a" -lm
on_sim "${run[@]}" "$out/static" preload "$out/plugin.so"
# Linking to the hooks works only if they come before the driver, and the self-test tells the two apart.
build_c before $from/frees.c "$hooks"
on_sim "$out/before" preload "$out/plugin.so"
build_c after $from/frees.c -L"$SIM" -Wl,--no-as-needed -lcuda "$hooks"
on_sim "$out/after" partly "$out/plugin.so"

build_c late $from/late.c
cp "$DUNNAGE_PREFIX/lib/libdunnage.so" "$out/copy.so"
on_sim "${run[@]}" "$out/late" "$out/plugin.so" "$out/copy.so" "$DUNNAGE_PREFIX/lib/libdunnage.so"

build_c exchange $from/exchange.c
on_sim "$out/exchange" none
on_sim "${run[@]}" "$out/exchange" preload

build_c libnccl_like.so -shared -fPIC -DLIBRARY $from/shortage.c
build_c shortage $from/shortage.c
on_sim "${run[@]}" "$out/shortage" "$out/libnccl_like.so"

build_c libucm_like.so -shared -fPIC -DLIBRARY $from/patcher.c
build_c patcher $from/patcher.c "$out/libucm_like.so"
on_sim "${run[@]}" "$out/patcher"

build_c libcupti.so.13 -shared -fPIC -DFAKE_CUPTI $from/profiler.c
build_c profiler $from/profiler.c
on_sim "$out/profiler" "$out/libcupti.so.13"

needs mpirun
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_oob_tcp_if_include=lo
on_sim mpirun -np 2 "${run[@]}" "$out/frees" preload "$out/plugin.so"
