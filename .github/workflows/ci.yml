name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 5 * * 1" # new releases of the dependencies arrive without a push

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  make:
    name: ${{ matrix.targets }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        targets: [test, test-oldest, test-newest]
        include:
          - os: ubuntu-latest
            targets: lint docs
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.targets == 'test-newest' && '3.13' || '3.11' }}
      - if: runner.os == 'Windows'
        run: choco install make --no-progress
      - run: make PYTHON=python ${{ matrix.targets }}
        env:
          PYTHONUTF8: "1"
          # PyPI's torch for Linux brings several gigabytes of CUDA libraries.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
