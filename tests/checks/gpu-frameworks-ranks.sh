#!/usr/bin/env bash
# Two ranks: CuPy's examples, and FSDP and isend on PyTorch's native allocator and on dunnage as its whole allocator.
# The frameworks bring their own NCCL. If that cannot put two ranks on this machine, name one that can in LD_PRELOAD.
. tests/checks/support/common.sh
. tests/checks/support/python.sh
needs_gpu
[[ ${DUNNAGE_GPU_RANKS:-} = 1 ]] || skip "needs two NCCL ranks"
. tests/checks/support/mpi.sh
for module in torch cupy mpi4py; do needs_module $module; done

for example in cupy_fft heap; do launch 2 python3 examples/python/$example.py; done
for mode in native whole attached; do
    for rank in 0 1; do
        start $mode$rank timeout 120 python3 tests/checks/gpu/whole_ranks.py $mode $rank "$DUNNAGE_SCRATCH/$mode.store"
    done
done
finish

digests() { grep -h '^rank' "$DUNNAGE_SCRATCH/$1"{0,1}; }
[[ $(digests native | wc -l) = 6 ]] || fail "results are missing"
for mode in whole attached; do
    diff <(digests native) <(digests $mode) || fail "$mode differs from the native allocator"
done
echo "FSDP and isend match the native allocator bit for bit"
