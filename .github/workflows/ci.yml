# Runs .ci/run, with its parts side by side. Each PostgreSQL gets make test and make test-all.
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
    name: ${{ matrix.part }}
    runs-on: ubuntu-24.04
    # The lint rules are those of Debian 12's tools, and its PostgreSQL is the oldest supported.
    container:
      image: debian:12
      options: --init
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        part: [lint, system, "16", "17", "18"]
    steps:
      - name: Install what the next two steps need
        run: |
          apt-get update -qq
          apt-get install -qq --yes --no-install-recommends bzip2 ca-certificates git make
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # The upgrade tests build the previous release from its commit.
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.part != 'lint'
        with:
          init-shell: none
      - name: Run
        env:
          PART: ${{ matrix.part }}
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          .ci/run "$PART"
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: results-${{ matrix.part }}
          path: .build/results
          include-hidden-files: true
          if-no-files-found: ignore
