#!/usr/bin/env bash
# Runs every test that this machine can run, and ends in counts and a reason for each skip.
set -uo pipefail

usage() {
    cat <<'TEXT'
usage: ./cuda-check.sh [--strict] [--gpu-only] [SUITE...]
       ./cuda-check.sh --bundle DIR

  SUITE         run only these: a test program such as `pool`, `doc`, or a script in tests/checks
  --strict      fail on any skip that missing hardware does not explain
  --gpu-only    leave out the tests that need no GPU
  --bundle DIR  build tests, examples and benchmarks into DIR, whose own cuda-check.sh needs no cargo

Each suite is stopped after DUNNAGE_CHECK_TIMEOUT seconds (default 600).
TEXT
}

die() {
    echo "cuda-check: $*" >&2
    exit 2
}

strict='' gpu_only='' bundle='' suites=()
while (($#)); do
    case $1 in
        --strict) strict=1 ;;
        --gpu-only) gpu_only=1 ;;
        --bundle) bundle=$(realpath -m "${2:?--bundle needs a folder}") && shift ;;
        -h | --help) usage && exit 0 ;;
        -*) usage >&2 && exit 2 ;;
        *) suites+=("$1") ;;
    esac
    shift
done

cd "$(dirname "$0")" || exit 2
work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
: >"$work/results"

wanted() { ((${#suites[@]} == 0)) || [[ " ${suites[*]} " == *" $1 "* ]]; }
limited() { timeout -k 5 "${DUNNAGE_CHECK_TIMEOUT:-600}" "$@"; }
# Appends a line of: passed, failed or skipped; the test; the reason.
result() { printf '%s\t%s\t%s\n' "$1" "$2" "${3:-}" >>"$work/results"; }

# Builds with the given cargo command, and prints the executables that lie in deps/: tests or benchmarks.
build() {
    command -v cargo >/dev/null || die "cargo was not found. Install Rust, or run a bundle made with --bundle."
    cargo "$@" --all-features --message-format=json-render-diagnostics |
        sed -n 's|.*"executable":"\([^"]*/deps/[^"]*\)".*|\1|p' | sort
}

suite_of() { basename "$1" | sed 's/-[0-9a-f]\{16\}$//'; }

scripts() {
    local script
    for script in tests/checks/*.sh; do
        [[ -f $script ]] && wanted "$(basename "$script" .sh)" && echo "$script"
    done
}

make_bundle() {
    [[ ! -e $bundle || -f $bundle/.dunnage-bundle || -z $(ls -A "$bundle") ]] ||
        die "$bundle is neither empty nor an earlier bundle. Choose another folder."
    local tests benches out file name
    tests=$(build test --no-run --workspace) &&
        benches=$(build build --release --package dunnage --package dunnage-c --bins --examples --bench '*') || die "the build failed"
    out=$(dirname "$(dirname "${tests%%$'\n'*}")")/../release
    rm -rf "$bundle" && mkdir -p "$bundle"/build/{deps,examples,benches} && touch "$bundle/.dunnage-bundle" || exit 2
    for file in $tests; do
        wanted "$(suite_of "$file")" && install -s "$file" "$bundle/build/deps/"
    done
    for file in $benches; do install -s "$file" "$bundle/build/benches/$(suite_of "$file")"; done
    for file in examples/*.rs examples/*/main.rs; do
        name=$(basename "${file%/main.rs}" .rs)
        [[ -f $out/examples/$name ]] && install -s "$out/examples/$name" "$bundle/build/examples/"
    done
    install -s "$out/dunnage" "$bundle/build/" && cp -r cuda-check.sh examples benches "$bundle/" || exit 2
    if [[ -n $(scripts) ]]; then
        cp -r --parents tests/checks tests/python "$bundle/" && rm -f "$bundle"/tests/checks/cargo-* || exit 2
        ffi/install.sh "$bundle/prefix" >&2 || die "the installation failed"
        for file in $(scripts); do
            name=$(basename "$file" .sh)
            [[ -f tests/checks/$name.prebuild ]] || continue
            mkdir -p "$work/$name" "$bundle/prebuilt/$name"
            DUNNAGE_PREFIX=$bundle/prefix DUNNAGE_SCRATCH=$work/$name DUNNAGE_PREBUILT=$bundle/prebuilt/$name \
                "tests/checks/$name.prebuild" >&2 || echo "cuda-check: $name could not be prebuilt" >&2
        done
    fi
    echo "Copy $bundle to the GPU node, and run its ./cuda-check.sh. The benchmarks are in build/benches."
}

# Sets DUNNAGE_GPU and DUNNAGE_GPU_RANKS from what really works, and NCCL's settings for ranks that share a GPU.
find_hardware() {
    local report
    report=$("$1" doctor --json --require vmm 2>/dev/null) && [[ $report == *'"simulated": false'* ]] || return 0
    export DUNNAGE_GPU=1
    "$1" doctor
    number() { sed -n "s/^  \"$1\": \([0-9]*\).*/\1/p" <<<"$report"; }
    local nccl devices
    nccl=$(number nccl_version) devices=$(number devices)
    if ((${nccl:-0} > 0 && devices > 1)); then
        export DUNNAGE_GPU_RANKS=1
    elif ((${nccl:-0} >= 23003)); then
        export DUNNAGE_GPU_RANKS=1 NCCL_MULTI_RANK_GPU_ENABLE=1 NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
    fi
}

# Runs a libtest program. A test that ran twice, first as ignored, counts by its later result.
run_tests() {
    local suite=$1 status
    shift
    echo "== $suite"
    limited "$@" >"$work/log" 2>&1
    status=$?
    sed -n -e "s|^test \(.*\) \.\.\. ok$|passed\t$suite: \1\t|p" \
        -e "s|^test \(.*\) \.\.\. FAILED$|failed\t$suite: \1\t|p" \
        -e "s|^test \(.*\) \.\.\. ignored,\? \?\(.*\)$|skipped\t$suite: \1\t\2|p" "$work/log" >>"$work/results"
    if ((status != 0)); then
        grep -v -e ' \.\.\. ok$' -e ' \.\.\. ignored' "$work/log"
        grep -q ' \.\.\. FAILED$' "$work/log" && ((status == 101)) || result failed "$suite" "ended with status $status"
    fi
}

run_script() {
    local name prebuilt
    name=$(basename "$1" .sh) prebuilt=$PWD/prebuilt/$(basename "$1" .sh)
    echo "== $name"
    mkdir "$work/$name"
    (
        [[ -d $prebuilt ]] && export DUNNAGE_PREBUILT=$prebuilt
        DUNNAGE_SCRATCH=$work/$name limited "$1"
    ) >"$work/log" 2>&1
    case $? in
        0) result passed "$name" && if [[ $name == gpu-* ]]; then cat "$work/log"; fi ;;
        77) result skipped "$name" "$(tail -n 1 "$work/log")" ;;
        *) result failed "$name" && cat "$work/log" ;;
    esac
}

summarise() {
    awk -F '\t' -v strict="$strict" '
        !($2 in state) { order[++tests] = $2 }
        state[$2] != "failed" { state[$2] = $1; reason[$2] = $3 }
        END {
            for (i = 1; i <= tests; i++) {
                name = order[i]; why = reason[name]
                if (state[name] == "skipped" && strict && why !~ /^needs (a GPU|two NCCL ranks)/) state[name] = "failed"
                count[state[name]]++
                if (state[name] == "skipped") print "skipped  " name " (" why ")"
                if (state[name] == "failed") failures = failures "FAILED   " name (why == "" ? "" : " (" why ")") "\n"
            }
            printf "%s\n%d passed, %d failed, %d skipped\n", failures, count["passed"], count["failed"], count["skipped"]
            exit count["failed"] > 0 || tests == 0
        }' "$work/results"
}

if [[ -n $bundle ]]; then
    make_bundle
    exit
fi

profile=()
if [[ -f .dunnage-bundle ]]; then
    tests=$(ls -d "$PWD"/build/deps/* 2>/dev/null)
    out=$PWD/build
    export DUNNAGE_PREFIX=$PWD/prefix
else
    # The GPU tests check gigabytes, which needs an optimised build.
    [[ -e /dev/nvidiactl || -e /dev/dxg ]] && profile=(--release)
    tests=$(build test --no-run --workspace "${profile[@]}") || die "the build failed"
    out=$(dirname "$(dirname "${tests%%$'\n'*}")")
fi
unset DUNNAGE_GPU DUNNAGE_GPU_RANKS
find_hardware "$out/dunnage"

while read -r program; do
    suite=$(suite_of "$program")
    [[ -n $program ]] && wanted "$suite" || continue
    [[ -n $gpu_only ]] || run_tests "$suite" "$program" </dev/null
    if [[ -n ${DUNNAGE_GPU:-} && $("$program" --ignored --list) == *': test'* ]]; then
        without=(--skip gpu_ranks)
        [[ -n ${DUNNAGE_GPU_RANKS:-} ]] && without=()
        run_tests "$suite" "$program" --ignored --test-threads=1 "${without[@]}" </dev/null
    fi
done <<<"$tests"
if [[ ! -f .dunnage-bundle && -z $gpu_only ]] && wanted doc; then
    run_tests doc cargo test --doc --workspace --all-features "${profile[@]}"
fi

if [[ -n $(scripts) && ! -f .dunnage-bundle ]]; then
    export DUNNAGE_PREFIX=$work/prefix
    if ((${#profile[@]})); then install=(); else install=(--debug); fi
    ffi/install.sh "${install[@]}" "$DUNNAGE_PREFIX" >"$work/log" 2>&1 || { cat "$work/log" && result failed install; }
fi
for script in $(scripts); do
    [[ -z $gpu_only || $script == */gpu-* ]] && run_script "$script"
done

echo
summarise
