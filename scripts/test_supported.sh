#!/usr/bin/env bash
# Runs the tests on the oldest supported Python and dependencies, and on the newest of each.
# It needs uv, and about 6 GB for each environment under build/. Arguments go to pytest.
set -uo pipefail
cd "$(dirname "$0")/.."

status=0
while read -r name python resolution; do
    [[ ${ONLY:-$name} == "$name" ]] || continue
    environment="${ENVIRONMENTS:-build}/$name"
    uv venv --quiet --allow-existing --python "$python" "$environment" &&
        uv pip install --quiet --python "$environment" --upgrade --resolution "$resolution" --editable . &&
        uv pip install --quiet --python "$environment" --group dev &&
        "$environment/bin/python" -c 'import sys, torch; print("Python", sys.version.split()[0], "torch", torch.__version__)' &&
        "$environment/bin/python" -m pytest "$@" </dev/null || status=1
done <<'END'
oldest 3.11 lowest-direct
newest 3.13 highest
END
exit $status
