#!/usr/bin/env bash
# Installs larm if need be, then runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
cd "$root"
ruff check
ruff format --check
mypy
lint-imports
pytest "$@"
