#!/usr/bin/env bash
# The GPU tests, then the GPU benchmark with the default kernels and with the opt-in ones. Results go to $OUT.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} out=${OUT:-build/gpu} status=0
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "there is no CUDA device")'
"$python" -m pytest -q --device cuda tests/test_gpu_path.py || status=1

bench() {
    local name=$1
    shift
    set -- scripts/benchmark.py --device cuda --dtype float16 --prompt-length 512 --budgets 32 64 96 128 "$@"
    "$python" "$@" --contenders padded sorted hf-cb --json "$out/$name.json" || status=1
    HF_CB_ACCELERATORS=triton,graphs "$python" "$@" --contenders hf-cb --iterations 3 --json "$out/$name-opt-in.json" || status=1
}
bench opt-6.7b --model random:opt-6.7b --batch-size 2
bench qwen-1.5b --model random:qwen2.5-1.5b --count 256 --batch-size 64
exit $status
