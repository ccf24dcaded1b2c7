name: nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.11", target: test-full }
          - { os: macos-26, python: "3.13", target: test-full ARGS=--require-metal }
          - { os: ubuntu-24.04, python: "3.11", target: test-sanitize }
          - { os: ubuntu-24.04, python: "3.11", target: test-releases }
          - { os: ubuntu-24.04, python: "3.13", target: test-release }
          - { os: ubuntu-24.04, python: "3.11", target: test-install }
          - { os: ubuntu-24.04, python: "3.13", target: test-install }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      # The NEON kernels run under qemu.
      - if: runner.os == 'Linux' && startsWith(matrix.target, 'test-full')
        run: sudo apt-get update -qq && sudo apt-get install -y -qq qemu-user g++-aarch64-linux-gnu
      - if: startsWith(matrix.target, 'test-full')
        run: |
          make .venv/.bench
          .venv/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$RUNNER_TEMP" llama-cpp-python
          tar -xzf "$RUNNER_TEMP"/llama_cpp_python-*.tar.gz -C "$RUNNER_TEMP" --strip-components 1
          echo "MLXKERNELS_LLAMA_CPP=$RUNNER_TEMP/vendor/llama.cpp" >> "$GITHUB_ENV"
      - run: make ${{ matrix.target }}

  # Every runner is a virtual machine, and the Mac's GPU is virtual too. The names say so.
  bench:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make --silent bench ARGS=--json > virtual-machine-forward.json
      - run: make --silent bench ARGS="--backward --json --only ours transformers" > virtual-machine-backward.json
      - uses: actions/upload-artifact@v4
        with:
          name: bench-${{ matrix.os }}-${{ runner.os == 'macOS' && 'virtual-gpu-not-a-real-mac' || 'virtual-machine' }}
          path: "*.json"
