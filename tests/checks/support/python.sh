# Sourced by the Python checks, after common.sh. They use the installed tree's package, unless that is a wheel's.
needs python3
export PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=$DUNNAGE_PREFIX/share/dunnage/python${PYTHONPATH:+:$PYTHONPATH}

has_module() { python3 -c 'import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))' "$1" 2>/dev/null; }
needs_module() { has_module "$1" || skip "needs the Python package $1"; }

# start NAME COMMAND...: runs it beside the others, with its output in $DUNNAGE_SCRATCH/NAME. `finish` waits for all.
declare -A started=()
start() {
    "${@:2}" >"$DUNNAGE_SCRATCH/$1" 2>&1 &
    started[$1]=$!
}
finish() {
    local name failed=()
    for name in "${!started[@]}"; do
        wait "${started[$name]}" || failed+=("$name")
        tail -n 40 "$DUNNAGE_SCRATCH/$name"
    done
    ((${#failed[@]} == 0)) || fail "${failed[*]}"
}
