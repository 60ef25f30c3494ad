#!/usr/bin/env bash
# Installs the committed code as a wheel and from git, each into a fresh environment, and runs the README's
# snippet and commands.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone -q "$root" source
awk '/^```python/ {inside = 1; next} /^```/ && inside {exit} inside' source/README.md > snippet.py
grep -E '^(echo|hf-cb) ' source/README.md > commands.sh
for kind in wheel git; do
    "${PYTHON:-python3}" -m venv "$kind"
    "$kind/bin/pip" install -q "${TORCH:-torch}"
    if [ "$kind" = wheel ]; then
        wheel/bin/pip wheel -q --no-deps --wheel-dir dist ./source
        wheel/bin/pip install -q dist/*.whl
    else
        git/bin/pip install -q "git+file://$root"
    fi
    "$kind/bin/python" snippet.py | tee "$kind.txt"
    grep -q Paris "$kind.txt"
    mkdir "$kind/job"
    (cd "$kind/job" && PATH="$work/$kind/bin:$PATH" bash -e ../../commands.sh)
    grep -q '"id": "007".*Paris' "$kind/job/answers.jsonl"
    "$kind/bin/pip" install -q openai
    "$kind/bin/python" - "$kind/job/responses.jsonl" <<'END'
import json, sys
from openai.types import Completion
Completion.model_validate(json.load(open(sys.argv[1]))["response"]["body"], strict=True)
END
    echo "$kind: ok"
done
