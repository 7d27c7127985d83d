#!/usr/bin/env bash
# The DUNNAGE_* settings, and the stand-ins as a driver with their own variables.
. tests/checks/support/common.sh
unset DUNNAGE_{BACKING,HANDLES,PEER_ACCESS,POOL_LIMIT,POOL_MAX_IDLE,POOL_CHUNK_BYTES,LOG,SIM_PROFILE,SIM_FAULTS}

build_c describe tests/checks/c/describe.c
# prints WORDS VARIABLE=VALUE...
prints() {
    local output
    output=$(on_sim env "${@:2}" "$DUNNAGE_SCRATCH/describe" 2>&1)
    [[ $output == *"$1"* ]] || fail "with ${*:2}, expected '$1' in: $output"
}

prints 'default: backing=1 handles=1 peers=0 limit=-1 idle=4294967296 chunk=8388608 cuMemCreate returned NOT_PERMITTED'
all=(DUNNAGE_PEER_ACCESS=TRUE 'DUNNAGE_POOL_LIMIT=2 gb' DUNNAGE_POOL_MAX_IDLE=512M DUNNAGE_POOL_CHUNK_BYTES=16MiB
    DUNNAGE_SIM_PROFILE=fabric)
prints 'default: backing=1 handles=3 peers=2 limit=2147483648 idle=536870912 chunk=16777216' "${all[@]}"
prints 'own: backing=1 handles=1 peers=0 limit=-1 idle=5 chunk=2097152' "${all[@]}" DUNNAGE_BACKING=host_numa
prints 'default: backing=2' DUNNAGE_BACKING=Mem-Alloc
prints 'frameworks: backing=1 peers=2'
prints 'frameworks: backing=1 peers=0' DUNNAGE_PEER_ACCESS=off
prints 'frameworks: backing=2 peers=0' DUNNAGE_BACKING=mem_alloc
prints 'IMEX' DUNNAGE_HANDLES=fabric
prints 'DUNNAGE_POOL_LIMIT is "lots". Set it to a size' DUNNAGE_POOL_LIMIT=lots
prints 'dunnage INFO: ' DUNNAGE_LOG=info

dunnage=$DUNNAGE_PREFIX/bin/dunnage
! on_sim env DUNNAGE_ZERO_COPY=on "$dunnage" doctor --require settings &>/dev/null || fail "doctor misses that no hooks are preloaded"
on_sim "$dunnage" run --zero-copy -- "$dunnage" doctor --require settings >/dev/null
[[ $("$dunnage" run echo --zero-copy 2>&1) == 'dunnage: --zero-copy comes after'*$'\n--zero-copy' ]] || fail "a misplaced flag"
[[ $("$dunnage" run -- echo --zero-copy 2>&1) == --zero-copy ]] || fail "the program's own flag"

prints 'out of memory' DUNNAGE_SIM_PROFILE=device_bytes=1M
prints 'cuMemSetAccess returned UNKNOWN' DUNNAGE_SIM_FAULTS='gdr_map=12, cuMemSetAccess=999@1'
prints 'UNKNOWN' DUNNAGE_SIM_FAULTS=any@1
prints 'DUNNAGE_SIM_PROFILE: simulator profile `devices=many`' DUNNAGE_SIM_PROFILE=devices=many
prints 'DUNNAGE_SIM_FAULTS: `cuMemMap`' DUNNAGE_SIM_FAULTS=cuMemMap

build_c driver "${SANITIZE[@]}" tests/checks/c/driver.c
on_sim "$DUNNAGE_SCRATCH/driver"
status=0
output=$(on_sim "$DUNNAGE_SCRATCH/driver" breach 2>&1) || status=$?
[[ $status == 70 && $output == *'breach: ncclMemFree'* ]] || fail "a breach gave status $status and: $output"
