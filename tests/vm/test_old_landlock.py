"""The conformance suite on a kernel whose Landlock really is old, as an ordinary user."""

import os
import re

import pytest

pytestmark = pytest.mark.vm

FILES = "test_files.py test_isolation.py test_protected.py test_modes.py"
# The cases that pretend to be on an old ABI add nothing here, and the guest has no compiler.
CHOSEN = "nobody-landlock and not (every_landlock_abi or other_system_call_abi or static_program)"
ONE_IN = int(os.environ.get("CERCO_TEST_SAMPLE", 1))
SCRIPT = f"""
export CI=true HOME=/root CERCO_TEST_PATIENCE=120
mv /usr/bin/bwrap /root  # or `doctor` probes that backend too, which is slow when emulated
python3 -c 'from cerco.core.linux import landlock; print(landlock.examine())'
cd tests/conformance
python3 -m pytest -q --color=no --tb=short --durations=3 -p no:cacheprovider --one-in {ONE_IN} \\
    -k '{CHOSEN}' {FILES}
echo status=$?
"""


def test_landlock_conforms_on_abi_2(in_guest):
    console = in_guest(SCRIPT)
    print(console[-1500:])
    assert "Landlock ABI 2" in console and "status=0" in console, console[-8000:]
    assert int(re.search(r"(\d+) passed", console)[1]) > 100 / ONE_IN
