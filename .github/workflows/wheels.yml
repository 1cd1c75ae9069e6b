# Builds every wheel and runner on Linux, and tries each on a real machine of its kind.
name: wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: wheels-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

env:
  TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the compiler
        run: |
          pip install torch --index-url "$TORCH_INDEX"
          pip install ".[compile]"
      - name: Build the wheels and the runners
        run: |
          for machine in linux-x86_64 linux-aarch64 windows-x86_64 macos-aarch64 macos-x86_64; do
            system=${machine%-*} architecture=${machine#*-}
            CASTIRON_WHEEL_SYSTEM=$system CASTIRON_WHEEL_ARCH=$architecture \
              pip wheel --no-deps --wheel-dir "built/$machine" .
            (cd "built/$machine" && castiron runner --system "$system" --target "$architecture")
          done
          castiron runner --system android --library -o built/android
      - name: Compile one file for all of them
        run: python .github/smoke_test.py compile built generic x86_64-v3 aarch64
      - uses: actions/upload-artifact@v4
        with:
          name: built
          path: built
          if-no-files-found: error

  smoke-test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, machine: linux-x86_64, compiles: true }
          - { os: ubuntu-24.04-arm, machine: linux-aarch64, compiles: true }
          - { os: windows-2025, machine: windows-x86_64, compiles: true }
          - { os: macos-15, machine: macos-aarch64, compiles: true }
          # PyTorch no longer has wheels for Intel Macs.
          - { os: macos-15-intel, machine: macos-x86_64, compiles: false }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    env:
      MACHINE: ${{ matrix.machine }}
    steps:
      - uses: actions/checkout@v4
        with:
          sparse-checkout: .github
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          name: built
          path: built
      - name: Run the file from Python, without PyTorch
        run: |
          pip install "built/$MACHINE"/*.whl
          python .github/smoke_test.py run built
      - name: Run its self-test
        run: |
          runner=$(echo "built/$MACHINE"/castiron-run*)
          chmod +x "$runner"
          "$runner" --model_path built/model.iron --self-test
      - name: Compile on this machine
        if: matrix.compiles
        run: |
          pip install torch --index-url "$TORCH_INDEX"
          pip install "$(echo "built/$MACHINE"/*.whl)[compile]"
          python .github/smoke_test.py compile . native
          python .github/smoke_test.py run .
