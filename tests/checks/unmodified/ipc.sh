# Sourced. check_ipc RUNNER... builds ipc.c, and runs it through the runner with each kind of memory and each flag.
check_ipc() {
    local from=tests/checks/unmodified out=$DUNNAGE_SCRATCH run=("$DUNNAGE_PREFIX/bin/dunnage" run) flag
    build_c ipc $from/ipc.c
    build_c ipc-linked -DLINKED $from/ipc.c
    "$@" "$out/ipc" malloc || fail "the driver's own IPC"
    ! "$@" "$out/ipc" vmm 2>/dev/null || fail "VMM memory needs no flag"
    for flag in --ipc --zero-copy; do
        "$@" "${run[@]}" $flag -- "$out/ipc" malloc || fail "cuMemAlloc memory with $flag"
        "$@" "${run[@]}" $flag -- "$out/ipc" vmm 2>"$out/log" || fail "VMM memory with $flag: $(<"$out/log")"
        (($(grep -c 'exporter does not have' "$out/log") == 2)) || fail "a refusal has no cause: $(<"$out/log")"
        "$@" "${run[@]}" $flag -- "$out/ipc-linked" pool 2>"$out/log" || fail "pool memory with $flag: $(<"$out/log")"
    done
    "$@" "${run[@]}" --ipc -- "${run[0]}" doctor --require mpi >/dev/null || fail "doctor does not see --ipc"
}
