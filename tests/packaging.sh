#!/usr/bin/env bash
# Install the last commit as users do, from a wheel and from git, and run the demo away from it.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv tools
pip() { tools/bin/python -m pip --quiet --disable-pip-version-check "$@"; }

demo_runs() {
    local name=$1 source=$2
    tools/bin/python -m venv --without-pip "$name"
    pip --python "$name/bin/python" install --no-compile "$source"
    "$name/bin/devplugin" demo >"$name.txt"
    grep -q mlx5_ "$name.txt" || { cat "$name.txt"; echo "$name: the demo placed no NIC" >&2; exit 1; }
    echo "$name: the demo runs"
}

# From a clone, because setuptools packs whatever an earlier build left in build/.
git clone --quiet "$checkout" clone
pip wheel --no-deps --wheel-dir dist ./clone
rm -rf clone
demo_runs wheel dist/devplugin-*.whl
demo_runs git "git+file://$checkout"
