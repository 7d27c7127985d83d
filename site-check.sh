#!/usr/bin/env bash
# Runs the checks that need GDRCopy, several GPUs, fabric handles or several nodes, and writes one file to send back.
if (($# < 2)) || [[ ! -x $1/bin/dunnage ]]; then
    cat >&2 <<'TEXT'
usage: site-check.sh PREFIX LAUNCHER...

  PREFIX    an installed dunnage, which all nodes can read
  LAUNCHER  what starts two or more MPI ranks, one for each GPU, such as: mpirun -np 8

It needs mpicc. Run it in a folder that all nodes share. It writes dunnage-site.txt there.
TEXT
    exit 2
fi
DUNNAGE_PREFIX=$(realpath "$1") DUNNAGE_SCRATCH=$(mktemp -d "$PWD/dunnage-site.XXXXXX") || exit 2
launcher=("${@:2}") results=$PWD/dunnage-site.txt out=$DUNNAGE_SCRATCH dunnage=$DUNNAGE_PREFIX/bin/dunnage
trap 'rm -rf "$DUNNAGE_SCRATCH"' EXIT
cd "$(dirname "$0")" || exit 2
. tests/checks/support/common.sh
command -v mpicc >/dev/null || fail "mpicc was not found. Load your MPI's module first."
# Another MPI's headers need not be as free of warnings as our own programs are.
WARNINGS=()
CC=mpicc build_c hardware tests/checks/site/hardware.c
CC=mpicc build_c random -O1 tests/checks/unmodified/random.c

on_ranks() { timeout -k 5 600 "${launcher[@]}" env LD_LIBRARY_PATH="$LD_LIBRARY_PATH" "$@" </dev/null; }

hardware() {
    on_ranks NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=REG NCCL_DEBUG_FILE="$out/nccl.%h.%p" "$out/hardware" | sort -s -k2,2n || return
    echo "What NCCL's logs say of registering, and how often:"
    cat "$out"/nccl.* 2>/dev/null | grep -oE '(IPC|NET|NVLS|COLLNET) (register|reuse)|WARN.*|failed to.*' | sort | uniq -c || true
}

unmodified() {
    on_ranks "$out/random" 1 40 | sort >"$out/without" && on_ranks "$dunnage" run --zero-copy -- "$out/random" 1 40 | sort >"$out/with" &&
        diff "$out/without" "$out/with" && echo "the results are the same with --zero-copy"
}

step() {
    printf '\n== %s\n' "$*"
    "$@" || { echo "FAILED with status $?" && touch "$out/failed"; }
}

{
    step "$dunnage" --version
    step on_ranks "$dunnage" run -- "$dunnage" doctor
    step hardware
    step unmodified
} 2>&1 | tee "$results"
printf '\nSend back %s. It has the names of your hosts.\n' "$results"
[[ ! -e $out/failed ]]
