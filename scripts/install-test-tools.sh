#!/bin/sh
# Installs the programs that the tests run into .tools/, from conda-forge.
set -eu

prefix=$(cd "$(dirname "$0")/.." && pwd)/.tools/kubernetes
if [ -e "$prefix/installed" ] && [ -e "$prefix/bin/redis-server" ]; then
  exit 0
fi

if ! installer=$(command -v micromamba || command -v "${CONDA_EXE:-conda}"); then
  echo "install-test-tools.sh needs micromamba or conda" >&2
  exit 1
fi

rm -rf "$prefix"  # what an interrupted run left
"$installer" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
  etcd 'kubernetes-server=1.34' 'kubernetes-client=1.34' 'kubernetes-helm=4' actionlint openssl redis-server
touch "$prefix/installed"
