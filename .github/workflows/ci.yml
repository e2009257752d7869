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
  check:
    name: ${{ matrix.command }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # The last two are `make release-check`.
        command: [.ci/run, make test-long, make check-oldest]
    steps:
      - name: Make room for two copies of PyTorch's CUDA build
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/huggingface
            ~/.cargo/registry
            target
          key: ${{ matrix.command }}-${{ hashFiles('Cargo.lock', 'pyproject.toml') }}
          restore-keys: ${{ matrix.command }}-
      - run: rustup component add clippy rustfmt
      - run: .ci/setup
      - run: ${{ matrix.command }}
