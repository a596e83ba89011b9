import base64
import io
import os
import re
import subprocess
import tarfile
from importlib import resources

import pytest

from cerco.gateway.config.folder import load_config
from cerco.gateway.deploy import CLOUD_INIT_FILE, UNIT_FILE, deployment

WHEEL = "https://files.example.com/cerco-0.1.0-py3-none-any.whl#sha256=" + "0" * 64


def test_the_server_gets_the_configuration_and_no_secret_or_state(office, tmp_path):
    office.connect_shop()
    files = deployment(load_config(office.folder), None, None)
    packed = re.search(r"b64\n +content: \|\n((?: {6}.*\n)+)", files[CLOUD_INIT_FILE])[1]
    with tarfile.open(fileobj=io.BytesIO(base64.b64decode(packed))) as archive:
        assert {name.split("/")[0] for name in archive.getnames()} == {"gateway.toml", "agents"}
        assert {(each.uid, each.mode & 0o022) for each in archive} == {(0, 0)}
        archive.extractall(tmp_path)
    assert load_config(tmp_path).settings == load_config(office.folder).settings
    assert office.desk.canary not in files[CLOUD_INIT_FILE]
    assert re.search(r"/etc/cerco/tenant\n.*\n.*\n +acme\n", files[CLOUD_INIT_FILE])
    assert "\nUser=cerco\n" in files[UNIT_FILE]


def validator(*argv):
    return subprocess.run(argv, capture_output=True, text=True)


@pytest.mark.slow
def test_systemds_validators_accept_the_unit(office, need, tmp_path):
    analyze, unit = need("systemd-analyze"), tmp_path / UNIT_FILE
    text = deployment(load_config(office.folder), None, None)[UNIT_FILE]
    unit.write_text(text)
    verified = validator(analyze, "verify", unit)
    assert (verified.returncode, verified.stderr) == (0, "")
    scored = validator(analyze, "security", "--offline=true", "--threshold=40", unit)
    assert scored.returncode == 0, scored.stdout
    unit.write_text(text.replace("ProtectHome", "ProtectHom"))
    assert "ProtectHom" in validator(analyze, "verify", unit).stderr


@pytest.mark.slow
def test_cloud_inits_validator_accepts_the_file(cloud_init, office, tmp_path):
    file = tmp_path / CLOUD_INIT_FILE
    for options in ((None, None), ("agents.example.com", WHEEL)):
        file.write_text(deployment(load_config(office.folder), *options)[CLOUD_INIT_FILE])
        checked = validator(cloud_init, "schema", "--config-file", file)
        assert checked.returncode == 0 and "deprecat" not in checked.stdout.lower(), checked
    file.write_text(file.read_text().replace("homedir", "home_dir"))
    assert validator(cloud_init, "schema", "--config-file", file).returncode != 0


@pytest.fixture
def cloud_init(need):
    """Installing it would enable its services, so an unpacked copy can be named instead."""
    return os.environ.get("CERCO_CLOUD_INIT") or need("cloud-init")


STAND_INS = {
    "python3": 'mkdir -p "$3/bin"; cp "$DESTDIR/pip" "$3/bin/pip"',
    "systemd-run": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
    "systemctl": 'echo "$1" >> "$DESTDIR/systemctl.log"',
    "curl": '! grep -q sick "$DESTDIR/usr/local/bin/cerco"',
    "sleep": ":",
}


def test_an_upgrade_leaves_the_old_release_until_the_new_one_works(tmp_path):
    """Each "wheel" here is the script that it installs as the command."""

    def program(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / path).chmod(0o755)
        return tmp_path / path

    def install(text):
        script = resources.files("cerco.gateway") / "host_files/install.sh"
        env = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "DESTDIR": str(tmp_path)}
        return subprocess.run(["sh", script, program("wheel", text)], env=env, capture_output=True)

    for name, text in STAND_INS.items():
        program(f"bin/{name}", text)
    program("pip", 'cd "$DESTDIR"; ! grep -q broken wheel && cp wheel "${0%/*}/cerco"')
    program("srv/cerco/state/gateway.sqlite3", "")
    (link := tmp_path / "usr/local/bin/cerco").parent.mkdir(parents=True)
    link.symlink_to(old := program("opt/cerco/bin/cerco", ": old"))
    for wheel in (": broken", '[ "$2" != check ]', '[ "$2" != backup ]'):
        assert install(wheel).returncode and link.resolve() == old
    assert not (tmp_path / "systemctl.log").exists()
    assert not list(tmp_path.glob("opt/cerco-releases/*"))
    assert b"back in place" in install(": sick").stderr and link.resolve() == old
    assert install(": good").returncode == 0 and "good" in link.read_text() and old.exists()
    assert len(list(tmp_path.glob("opt/cerco-releases/*"))) == 1
