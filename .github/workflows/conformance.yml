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
    timeout-minutes: 120 # setting the account up, and removing it, each go through whole drives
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
          sudo apt-get install -y -qq less vim
          cerco setup --yes

      - name: Set up the dedicated account
        if: matrix.backends == 'windows-account'
        run: cerco setup --accept-weaker network.dns,files.shared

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

  # A report on real tools, in the run's summary. It fails only if the backend runs nothing.
  workday:
    name: a working day under ${{ matrix.backend }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, backend: landlock }
          - { os: macos-15, backend: seatbelt }
          - { os: windows-2025, backend: windows-account }
          - { os: windows-2025, backend: windows-token }
          - { os: windows-2025, backend: appcontainer }
    env:
      BACKEND: ${{ matrix.backend }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.13" # its private temporary folders differ from 3.11's on Windows

      - uses: actions/setup-go@v6
        with:
          go-version: stable
          cache: false

      - name: Install Cerco, uv and a headless Chromium
        run: |
          python -m pip install --require-hashes -r requirements.lock
          python -m pip install --no-deps .
          python -m pip install uv playwright
          export PLAYWRIGHT_BROWSERS_PATH="$RUNNER_TEMP/browsers"
          python -m playwright install --only-shell chromium
          browser=$(find "$PLAYWRIGHT_BROWSERS_PATH" -type f \( -name '*headless?shell' -o -name '*headless?shell.exe' \))
          echo "PLAYWRIGHT_BROWSERS_PATH=$PLAYWRIGHT_BROWSERS_PATH" >>"$GITHUB_ENV"
          echo "CHROME_PATH=$browser" >>"$GITHUB_ENV"

      - name: Set up the dedicated account
        if: matrix.backend == 'windows-account'
        run: cerco setup --accept-weaker network.dns,files.shared

      - name: Try the jobs
        run: python scripts/workday.py "$BACKEND" | tee -a "$GITHUB_STEP_SUMMARY"

      - name: Add what the probes find
        if: ${{ !cancelled() }}
        run: |
          { echo '```'; cerco doctor --all || true; echo '```'; } | tee -a "$GITHUB_STEP_SUMMARY"

      - name: Remove the dedicated account
        if: always() && matrix.backend == 'windows-account'
        run: cerco setup --remove

  # In PowerShell, since Git's bash would rewrite the Linux paths.
  wsl:
    name: wsl on windows-2025
    runs-on: windows-2025
    timeout-minutes: 60
    env:
      CERCO_TEST_BACKENDS: wsl
      CERCO_WSL_DISTRIBUTION: Ubuntu-24.04
      CERCO_WSL_PYTHON: /opt/cerco/bin/python
    defaults:
      run:
        shell: pwsh
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Install Cerco on Windows, and with bubblewrap in a distribution
        run: |
          $PSNativeCommandUseErrorActionPreference = $true
          python -m pip install --require-hashes -r requirements.lock
          python -m pip install --no-deps .
          wsl --install --distribution $env:CERCO_WSL_DISTRIBUTION --web-download --no-launch
          $inside = '--distribution', $env:CERCO_WSL_DISTRIBUTION, '--user', 'root', '--exec'
          wsl @inside apt-get update -qq
          wsl @inside apt-get install -y -qq bubblewrap python3-venv git gcc libc6-dev npm
          wsl @inside python3 -m venv /opt/cerco
          wsl @inside /opt/cerco/bin/pip install --require-hashes -r requirements.lock
          wsl @inside /opt/cerco/bin/pip install --no-deps .

      - name: Show what this system enforces
        run: cerco doctor
        continue-on-error: true

      - name: Run the portable suite
        run: python -m pytest --noconftest -m "slow or not slow" tests/conformance/test_portable.py

      - name: Try a working day's jobs
        if: ${{ !cancelled() }}
        run: python scripts/workday.py wsl | Tee-Object -Append -FilePath $env:GITHUB_STEP_SUMMARY
