name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # The tests install etcd and kube-apiserver with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install Prometheus and Chromium
        run: |
          sudo apt-get update
          sudo apt-get install --yes prometheus
          command -v chromium || sudo snap install chromium
      - run: make lint
      - run: make test
      - run: .venv/bin/pytest tests/docs/test_commands.py

  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 100
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # one test upgrades from an earlier commit
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: azure/setup-helm@v4
      - uses: helm/kind-action@v1
        with:
          install_only: true
      - run: make kind
