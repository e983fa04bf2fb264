#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, and runs each away from the checkout.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv venv
pip=(venv/bin/pip --quiet)
git clone --quiet "$checkout" clone
"${pip[@]}" wheel --no-deps --wheel-dir wheels ./clone
rm -rf clone

for source in wheels/*.whl "git+file://$checkout"; do
  "${pip[@]}" install --constraint "$checkout/constraints.txt" "$source"
  test -f venv/lib/python*/site-packages/narrowgemm/py.typed
  NARROWGEMM_CACHE_DIR=$(mktemp -d -p .)
  export NARROWGEMM_CACHE_DIR
  venv/bin/narrowgemm bench --quick
  venv/bin/narrowgemm check
  "${pip[@]}" uninstall --yes narrowgemm
done
