"""ACLs and extended attributes come back, and no undo widens access."""

import os
import struct

import pytest

from undo.sites import review

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
NOBODY = 0xFFFFFFFF
# The owner and user 1234 may read and write, and the group may not. The mode then shows 660.
ENTRIES = ((1, 6, NOBODY), (2, 6, 1234), (4, 0, NOBODY), (16, 6, NOBODY), (32, 0, NOBODY))
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in ENTRIES)


def access(*paths):
    return [
        (path.stat().st_mode, {name: os.getxattr(path, name) for name in os.listxattr(path)})
        for path in paths
    ]


@pytest.mark.parametrize("script", ["rm -r folder", "cd folder; cp file new; mv new file; rm fifo"])
def test_acls_and_attributes_come_back(site, script):
    file = site.write("folder/file", mode=0o600)
    os.mkfifo(fifo := site.ws / "folder/fifo")
    for path in (file, fifo):
        os.setxattr(path, ACCESS, ACL)
    os.setxattr(file, "user.origin", b"\0\xff")
    os.setxattr(file.parent, "user.empty", b"")
    original = access(file, fifo, file.parent)
    site.run(script).undo()
    assert access(file, fifo, file.parent) == original


def test_a_change_of_acl_alone_is_undone_and_redone(site):
    file = site.write("folder/file", mode=0o660)
    paths = (file, file.parent, site.ws)
    original = access(*paths)

    def share():
        os.setxattr(file, ACCESS, ACL)
        os.setxattr(file.parent, DEFAULT, ACL)
        os.setxattr(site.ws, "user.tag", b"x")

    changes = site.run(share)
    shared, undone = access(*paths), changes.undo()
    assert access(*paths) == original
    undone.undo()
    assert access(*paths) == shared


def test_what_comes_back_inherits_no_default_acl(site):
    file = site.write("folder/file", mode=0o640)
    os.setxattr(site.ws, DEFAULT, ACL.replace(b"\1\0\6", b"\1\0\7"))
    original = access(file, file.parent)
    site.run("rm -r folder").undo()
    assert access(file, file.parent) == original


def test_a_closed_file_keeps_its_attributes_and_stays_closed(site):
    file = site.write("file")
    os.setxattr(file, "user.note", b"kept")
    file.chmod(0)
    site.run("rm -f file").undo()
    assert file.stat().st_mode & 0o777 == 0
    file.chmod(0o600)
    assert os.getxattr(file, "user.note") == b"kept"


def test_a_review_leaves_the_workspaces_own_acl(own_site):
    os.setxattr(own_site.ws, DEFAULT, ACL)
    assert [change.path for change in review(own_site, "touch new")] == ["new"]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file to a foreign group")
def test_a_group_that_cannot_be_restored_does_not_pass_its_rights_to_another(site):
    file, user = site.write("folder/file", mode=0o664), os.geteuid()
    file.parent.chmod(0o770)
    os.seteuid(0)
    for path in (file, file.parent):
        os.chown(path, -1, 4321)
    os.seteuid(user)
    site.run("rm -r folder").undo()
    modes = [path.stat().st_mode & 0o777 for path in (file, file.parent)]
    assert modes == ([0o644, 0o700] if user else [0o664, 0o770])
