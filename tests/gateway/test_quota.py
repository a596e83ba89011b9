import asyncio
import os

import pytest

from cerco.gateway import quota
from desk import wait_until
from gateway.office import Office, Visitor, cerco_argv, denial

LIMIT = 1 << 20
HIDING_PLACES = {
    "closed": ("d", "chmod 0 d"),
    "unsearchable": ("d", "chmod 600 d"),
    "unlistable": ("d", "chmod 100 d"),
    "nested": ("a/b/c", "chmod 0 a/b/c a/b a"),
    "odd name": ("'0\t.\nx: No such file or directory\n'", "chmod 0 0*"),
    "the session's folder": (".", "chmod 0 ."),
    "the cache": ("$XDG_CACHE_HOME/d", "chmod 0 $XDG_CACHE_HOME/d"),
}


def serve(office):
    """As the desk's account, and measuring often. Gives a function that makes a visitor."""
    office.configure(limits={"session_size": LIMIT, "sandbox_idle": 0.2})
    issue = cerco_argv(office.desk, "gateway", "token", office.folder, "--account", "support-user")
    (token,) = office.desk.host(*issue).stdout.splitlines()
    office.start_process("--backend", office.desk.backend)
    return lambda: Visitor(office, token)


def hide(user, folder, closing):
    """The folder is closed before the file grows, so no measure ever sees it open and large."""
    script = f"mkdir -p {folder}; exec 3>{folder}/f; {closing}; head -c 2M /dev/urandom >&3"
    user.call("run", argv=["sh", "-c", f"{script}; sleep 8"])
    assert denial(user.call("run", argv=["true"])) == (410, "session", "expired"), closing
    sql = "SELECT reason FROM audit WHERE (session, code) = (?, 'session_too_large')"
    assert wait_until(lambda: user.office.sql(sql, user.session))
    return user.office.sql(sql, user.session)[0]["reason"]


@pytest.fixture
def own_office(any_desk, world):
    office = Office(any_desk, world)
    yield office
    office.stop()


@pytest.mark.lengthy
def test_what_lies_in_a_closed_folder_is_counted(own_office):
    visitor = serve(own_office)
    for place in HIDING_PLACES.values():
        assert "took more than" in hide(visitor(), *place)
    look = "stat -c %a.%z d"
    honest = visitor().sh(f"mkdir d; echo x > d/f; chmod 0 d; {look}; sleep 2; {look}")
    before, after = honest["stdout"].splitlines()
    assert before == after and before.startswith("0.")


@pytest.mark.lengthy
def test_without_a_capability_a_closed_folder_costs_no_session_its_work(own_office):
    desk = own_office.desk
    if desk.account.uid == 0:
        pytest.skip("no folder is closed to root")
    # As under AppArmor, bubblewrap runs sandboxes but gives `du` no capability.
    wrapper = desk.write(
        desk.home / "bwrap",
        '#!/bin/sh\ncase "$*" in *READ_SEARCH*) exit 1;; esac\nexec /usr/bin/bwrap "$@"\n',
    )
    wrapper.chmod(0o755)
    desk.env["CERCO_BWRAP"] = str(wrapper)
    (desk.home / ".cargo/registry/cache").mkdir(parents=True)
    own_office.edit("agents/support/policy.toml", extends=["rust"])
    visitor = serve(own_office)
    user = visitor()
    user.sh("mkdir d; echo mine > d/f; chmod 0 d; sleep 2")
    assert user.sh("chmod 700 d; cat d/f")["stdout"] == "mine\n"
    assert "took more than" in hide(visitor(), "open", "mkdir d; chmod 0 d")
    # Cerco closes some folders of its own, which must not count against a session.
    assert visitor().sh("sleep 2")["exit_code"] == 0
    if desk.backend == "bubblewrap" and os.getuid() == 0:
        assert list(desk.state.glob("homes/*/private*/in/stores/*/*/work/work"))


def ended(meter, folders, rounds=1):
    paths = {session: [str(folder)] for session, folder in folders.items()}
    return [asyncio.run(meter.sessions_to_end(paths, LIMIT)) for _ in range(rounds)][-1]


def test_odd_and_missing_paths_are_each_given_their_own_size(tmp_path):
    small = tmp_path / "small"
    large = tmp_path / f"large\n4\t{small}"
    for folder in (small, large):
        folder.mkdir(parents=True)
    (large / "f").write_bytes(os.urandom(2 * LIMIT))
    folders = {"gone": tmp_path / "gone", "large": large, "small": small}
    assert list(ended(quota.DiskMeter(), folders, rounds=3)) == ["large"]


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "failure",
    [
        "kill -KILL $$",
        "echo 'du: fts_read failed: No such file or directory' >&2; exit 1",
        "echo 'du: Input/output error' >&2",
        "exec sleep 60",
    ],
)
def test_a_session_on_which_du_fails_is_ended_and_shields_no_other(tmp_path, monkeypatch, failure):
    folders = {name: tmp_path / name for name in ("broken", "large", "small")}
    for folder in folders.values():
        folder.mkdir()
    (folders["large"] / "f").write_bytes(os.urandom(2 * LIMIT))
    du = tmp_path / "du"
    du.write_text(f'#!/bin/sh\ncase "$*" in */broken*) {failure};; esac\nexec /usr/bin/du "$@"\n')
    du.chmod(0o755)
    monkeypatch.setattr(quota, "_program", lambda name: str(tmp_path / name))
    monkeypatch.setattr(quota, "_PATIENCE", 0.5 if "sleep" in failure else 60)
    meter = quota.DiskMeter()
    assert list(ended(meter, folders, rounds=2)) == ["large"]
    assert list(ended(meter, folders)) == ["broken", "large"]


def test_no_session_is_blamed_when_du_cannot_run_at_all(tmp_path, monkeypatch):
    meter = quota.DiskMeter()
    with monkeypatch.context() as patch:
        patch.setattr(quota, "_program", lambda name: str(tmp_path / name))
        for _ in range(4):
            with pytest.raises(OSError, match="no session's size can be measured"):
                ended(meter, {"honest": tmp_path})
    assert ended(meter, {"honest": tmp_path}) == {}


def test_a_folder_that_du_cannot_open_is_reported_once(tmp_path, monkeypatch, caplog):
    du = tmp_path / "du"
    du.write_text("#!/bin/sh\necho 'du: d: Permission denied' >&2\nexec /usr/bin/du \"$@\"\n")
    du.chmod(0o755)
    monkeypatch.setattr(quota, "_program", lambda name: str(tmp_path / name))
    assert ended(quota.DiskMeter(), {"honest": tmp_path}, rounds=4) == {}
    assert caplog.text.count("session_size is weaker here") == 1
