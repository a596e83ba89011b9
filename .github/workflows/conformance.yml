name: Conformance

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: conformance-${{ github.ref }}
  cancel-in-progress: true

jobs:
  conformance:
    name: ${{ matrix.backends }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, backends: bubblewrap landlock }
          - { os: macos-15, backends: seatbelt }
          - { os: windows-2025, backends: windows-account }
          - { os: windows-2025, backends: windows-token }
          - { os: windows-2025, backends: appcontainer }
    env:
      CERCO_TEST_BACKENDS: ${{ matrix.backends }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Install Cerco
        run: |
          python -m pip install --require-hashes -r requirements.lock
          python -m pip install --no-deps .

      - name: Install bubblewrap, and let it make user namespaces
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq bubblewrap less vim
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0

      - name: Set up the dedicated account
        if: matrix.backends == 'windows-account'
        run: cerco setup

      # Only for the log: the suite runs the same probes, on this job's backends alone.
      - name: Show what this system enforces
        run: cerco doctor
        continue-on-error: true

      - name: Run the portable suite
        run: python -m pytest --noconftest -m "" tests/conformance/test_portable.py

      - name: Run the Linux suite
        if: runner.os == 'Linux'
        run: python -m pytest -n auto tests/conformance --ignore tests/conformance/test_portable.py

      - name: Remove the dedicated account
        if: always() && matrix.backends == 'windows-account'
        run: cerco setup --remove
