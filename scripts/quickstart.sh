#!/usr/bin/env bash
# Installs larm if need be, then trains a small model. Arguments are KEY=VALUE settings.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
exec larm quickstart "$@"
