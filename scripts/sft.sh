#!/usr/bin/env bash
# Usage: scripts/sft.sh [CONFIG.yaml] [KEY=VALUE ...]. `accelerate config` decides the devices.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
exec accelerate launch -m larm sft "$@"
