#!/usr/bin/env bash
# Installs the committed code as a wheel and from git, each into a fresh environment, and runs the README's
# snippet and commands. Then the wheel gets the `serve` extra, and the README's server must answer.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone -q "$root" source
awk '/^```python/ {inside = 1; next} /^```/ && inside {exit} inside' source/README.md > snippet.py
grep -E '^(echo|hf-cb) ' source/README.md | grep -v '^hf-cb serve' > commands.sh
serve=$(grep -E '^hf-cb serve' source/README.md | sed 's/ *#.*//')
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

wheel/bin/pip install -q "$(echo dist/*.whl)[serve]"
wheel/bin/$serve --port 0 > server.txt &
server=$!
trap 'kill "$server" 2> /dev/null || true; rm -rf "$work"' EXIT
until grep -q "API key" server.txt; do kill -0 "$server"; sleep 1; done
wheel/bin/python - <<'END'
import openai
first, second = (line.split() for line in open("server.txt").readlines()[:2])
client = openai.OpenAI(base_url=first[-1], api_key=second[-1])
chat = [{"role": "user", "content": "What is the capital of France?"}]
done = client.chat.completions.create(model=first[1], messages=chat, temperature=0, max_tokens=16)
assert "Paris" in done.choices[0].message.content
END
kill "$server"
wait "$server"
echo "serve: ok"
