# Sourced by the other scripts. Activates the checkout's .venv, after creating it if it is missing
# or out of date.

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
versions="$root/scripts/tested-versions.txt"

find_python() {
    for candidate in "${PYTHON:-python3}" python3.11 python3.12 python3.13; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "larm needs Python 3.11 or newer. Install it, or set PYTHON to its path." >&2
    return 2
}

pip_install() {
    python -m pip install --quiet --no-compile --constraint "$versions" "$@"
}

# The default Linux build brings several GB of CUDA libraries.
install_torch_for_cpu() {
    local torch
    torch="$(grep '^torch==' "$versions")"
    pip_install "$torch+cpu" 2>/dev/null && return
    # pip's indexes do not have it. uv knows where PyTorch publishes it.
    python -m pip install --quiet uv
    python -m uv pip install --quiet --torch-backend cpu --constraint "$versions" "$torch"
}

if [ ! -x "$root/.venv/bin/python" ]; then
    python="$(find_python)"
    "$python" -m venv "$root/.venv"
fi
source "$root/.venv/bin/activate"

wanted="$(cat "$versions" "$root/pyproject.toml" | cksum)"
if [ "$(cat "$root/.venv/installed" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing larm into $root/.venv. This takes a few minutes, once." >&2
    if [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
        install_torch_for_cpu
    fi
    pip_install --editable "$root[dev]"
    # pip would compile on one core. Some packages ship files that do not compile.
    python -m compileall -qq -j 0 "$root/.venv/lib" 2>/dev/null || true
    echo "$wanted" >"$root/.venv/installed"
fi
