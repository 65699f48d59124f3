#!/bin/sh
# Installs torch's CPU build for the given Python, unless it has torch already.
# Left to itself, pip on Linux takes the CUDA build, which is several gigabytes.
set -eu

version=2.13.0
python=${1:?usage: install-torch.sh PYTHON}

if "$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'; then
  exit 0
fi

if [ "$(uname -s)" != Linux ]; then
  exec "$python" -m pip install "torch==$version"
fi

if "$python" -m pip install --dry-run --no-deps --quiet "torch==$version+cpu" 2>/dev/null; then
  exec "$python" -m pip install "torch==$version+cpu"
fi
exec "$python" -m pip install --index-url https://download.pytorch.org/whl/cpu "torch==$version+cpu"
