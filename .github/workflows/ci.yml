name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      - name: Cache compiled dependencies
        uses: Swatinem/rust-cache@v2
        with:
          cache-on-failure: true
          # Pull requests read main's cache. Caches of their own would push it out of the repository's quota.
          save-if: ${{ github.ref == 'refs/heads/main' }}
      - name: Allow user namespaces, which confine commands
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: PATH=$RUNNER_TEMP/bin:$PATH .ci/run
