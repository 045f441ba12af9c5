name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-22.04 # Later images refuse the `unshare` that the TPU compiler runs under.
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.12
            3.13
      - run: .ci/run
        env:
          JAXEXT_REQUIRE_TPU: "1"
          JAXEXT_EMULATE: "0" # The runners below are the real thing.

  platforms:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest, ubuntu-24.04-arm]
        python: ["3.12"]
        include:
          - { os: ubuntu-latest, python: "3.13" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: The README's test command
        shell: bash
        run: bash -ec "$(grep -m1 '^pip install ".\[test\]"' README.md | tr -d '\r')"
