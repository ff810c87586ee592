#!/bin/sh
# Build a virtual environment from the lock: install.sh VENV FLAVOR [LAYER...]
# FLAVOR is cpu or cuda; each LAYER names a further file in requirements/.
set -eu
venv=$1 flavor=$2
shift 2
locks=$(dirname "$0")/../requirements
export UV_SYSTEM_CERTS=1 UV_LINK_MODE=copy

case $flavor in cpu | cuda) ;; *) echo "FLAVOR is cpu or cuda, not '$flavor'" >&2 && exit 2 ;; esac

if [ ! -x "$venv/bin/uv" ]; then
    python=$(command -v python3.11 || command -v python3)
    "$python" -m venv "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check --require-hashes -r "$locks/uv.txt"
fi
install() { "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --require-hashes --no-deps "$@"; }

# The CPU build is pinned for one platform. Elsewhere the ordinary torch, which also runs on a CPU, takes its place.
platform=$("$venv/bin/python" -c 'import platform, sys; print(sys.platform, platform.machine(), *sys.version_info[:2])')
if [ "$flavor" = cuda ] || [ "$platform" != "linux x86_64 3 11" ]; then
    install -r "$locks/cuda.txt"
elif [ -n "${PIP_FIND_LINKS:-}" ]; then
    install -r "$locks/cpu.txt" --no-index --find-links "$PIP_FIND_LINKS"
else
    install -r "$locks/cpu.txt" --torch-backend cpu
fi
for layer in common "$@"; do
    install -r "$locks/$layer.txt"
done
