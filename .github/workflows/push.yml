name: push

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.11", options: "" }
          - { os: ubuntu-24.04, python: "3.13", options: "" }
          # A virtual Mac. A Metal test may skip only if its GPU proves to lack nax, simdgroup
          # matrices or bfloat, so the sequential kernels must run.
          - { os: macos-26, python: "3.13", options: --require-metal }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run ${{ matrix.options }}

  # The virtual GPU cannot run every kernel, but Apple's compiler can read them all.
  apple-compiler:
    runs-on: macos-26
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
      - run: make test-apple-compiler
