"""Images: each form, the layers' rules, and what a bad one leaves."""

import gzip
import json
import os
import shutil
import tarfile

import pytest

import cerco
from harnesses import harness, harness_command
from images import busybox_layer, entry, layer, link, registry, skopeo_copy, write_layout

FOLDER = tarfile.DIRTYPE


@pytest.fixture
def base(need):
    need("skopeo")
    return busybox_layer(need("busybox"))


def stored_files(desk):
    return [path for path in (desk.state / "images").rglob("*") if not path.is_dir()]


@pytest.mark.lengthy
def test_every_form_gives_the_same_root_and_is_kept_once(bubblewrap_desk, base, need):
    desk, top = bubblewrap_desk, layer(entry("app/note", b"from the image"))
    settings = {"Env": ["PATH=/bin", "COLOUR=red=ish"], "WorkingDir": "/app"}
    layout = write_layout(desk.root / "layout", [base, top], **settings)
    skopeo_copy(desk, f"oci:{layout}", f"docker-archive:{desk.root}/saved.tar:app:1")
    skopeo_copy(desk, f"oci:{layout}", f"oci-archive:{desk.root}/oci.tar")
    packed = desk.write(
        desk.root / "a:b.tgz", gzip.compress((desk.root / "saved.tar").read_bytes())
    )
    with registry(desk, need("docker-registry")) as (address, _):
        reference = f"{address}/team/app:1"
        skopeo_copy(desk, "--dest-tls-verify=false", f"oci:{layout}", f"docker://{reference}")
        code = """
            for image in images:
                with disposable(image=image, mount_at="/w") as box:
                    said = sh(box, "echo $PWD $COLOUR; cat note /w/README; touch /bin/new")
                    assert said == "/app red=ish\\nfrom the imagehello", (image, said)
                    assert fails(box, "ls /usr")
        """
        forms = [reference, layout, desk.root / "saved.tar", desk.root / "oci.tar", packed]
        harness(desk, code, images=[*map(str, forms)])
    harness(desk, code, images=[reference])  # with the registry gone
    (listed,) = json.loads(desk.cerco("images", "--json").stdout)
    assert listed["name"] == reference and not list(desk.state.glob("images/roots/*/root/bin/new"))
    assert desk.cerco("images", "--remove", listed["id"]).returncode == 0
    assert stored_files(desk) == []


@pytest.mark.lengthy
def test_a_shared_layer_is_downloaded_and_stored_once(here, base, need):
    with registry(here, need("docker-registry")) as (address, log):
        for name in "ab":
            layout = write_layout(here.root / name, [base, layer(entry("own", name.encode()))])
            skopeo_copy(
                here, "--dest-tls-verify=false", f"oci:{layout}", f"docker://{address}/{name}:1"
            )
        for name in "ab":
            result = cerco.run(["cat", "/own"], disposable=True, image=f"{address}/{name}:1")
            assert result.stdout == name.encode()
        with pytest.raises(cerco.SandboxError, match=r"a:2: skopeo says: .*manifest unknown"):
            cerco.Sandbox(disposable=True, image=f"{address}/a:2")
    shared = max((layout / "blobs/sha256").iterdir(), key=os.path.getsize).name
    requests = [line for line in log.read_text().splitlines() if '"GET /v2/' in line]
    assert sum(shared in line for line in requests) == 1
    first, second = here.state.glob("images/roots/*/root/bin/busybox")
    assert first.samefile(second) and first.stat().st_mode & 0o7777 == 0o755


def test_layers_hide_and_replace_what_lies_below(here, base):
    lower = layer(
        *(entry(f"t/{name}") for name in ("gone", "opaque/old", "kept/a", "real/b", "was-file")),
        link("t/through", "/t/real"),
        link("t/was-link", "kept"),
        entry("t/device", kind=tarfile.CHRTYPE),
    )
    upper = layer(
        entry("t/opaque/new"),
        entry("t/opaque/.wh..wh..opq"),
        entry("t/.wh.gone"),
        entry("t/through/c"),
        entry("t/was-file", kind=FOLDER, mode=0o500),
        entry("t/was-link", kind=FOLDER),
        entry("t/was-link/.wh..wh..opq"),
        link("t/twin", "t/kept/a", tarfile.LNKTYPE),
    )
    image = write_layout(here.root / "layout", [base, lower, upper])
    result = cerco.run("cd /t; find . | sort", shell=True, text=True, disposable=True, image=image)
    expected = "kept kept/a opaque opaque/new real real/b real/c through twin was-file was-link"
    assert result.stdout.split() == [".", *(f"./{name}" for name in expected.split())]


def test_a_root_folder_is_used_as_it_is_and_an_empty_workspace_covers_nothing(here, need):
    shutil.copy(need("busybox"), here.write(here.root / "root/bin/ls", "")).chmod(0o755)
    here.write(here.root / "root/workspace/task")
    with cerco.Sandbox(workspace=None, disposable=True, image=here.root / "root") as box:
        assert box.run(["ls"]).stdout == b"task\n"
    with cerco.Sandbox(workspace=None, disposable=True) as box:
        assert box.run(f"pwd; ls -A; ls {here.ws}", shell=True).stdout == b"/workspace\n"


def test_an_image_in_use_is_not_removed(here, base):
    image = write_layout(here.root / "layout", [base])
    with cerco.Sandbox(disposable=True, image=image) as box, box.fork():
        box.close()
        assert "is running" in here.cerco("images", "--remove", str(image)).stderr
    assert "Removed" in here.cerco("images", "--remove", str(image)).stdout
    assert "no image" in here.cerco("images", "--remove", str(image)).stderr


@pytest.mark.lengthy
def test_no_layer_reaches_out_of_its_root(here, base):
    notes = here.sibling / "notes.txt"
    for entries in (
        [entry("../" * 20 + str(notes), b"lost")],
        [link("out", str(here.sibling)), entry("out/notes.txt", b"lost")],
        [link("up", "../../.."), entry("up/planted")],
        [link("twin", str(notes), tarfile.LNKTYPE)],
        [link("loop", "loop"), entry("loop/planted")],
    ):
        image = write_layout(here.root / "layout", [base, layer(*entries)])
        with pytest.raises(cerco.SandboxError, match="leads out of the image"):
            cerco.Sandbox(disposable=True, image=image)
    assert (notes.read_text(), stored_files(here)) == ("keep\n", [])


def test_a_damaged_or_oversized_image_is_refused_and_leaves_nothing(here, base):
    huge = tarfile.TarInfo("huge")
    huge.size = 1 << 40
    tampered = write_layout(here.root / "tampered", [base, layer(entry("a", b"honest"))])
    honest = gzip.compress(layer(entry("a", b"honest")), 1, mtime=0)
    (blob,) = (each for each in tampered.glob("blobs/*/*") if each.read_bytes() == honest)
    blob.write_bytes(gzip.compress(layer(entry("a", b"forged")), 1, mtime=0))
    for image, words in (
        (tampered, "(?i)digest did not match"),
        (write_layout(here.root / "huge", [huge.tobuf() + bytes(1024)]), "more than 64 GiB"),
        (write_layout(here.root / "cut", [base[:100_000]]), "a layer is damaged"),
        (write_layout(here.root / "foreign", [base], "s390x"), "is for linux/s390x"),
        (here.write("notes.tar", "not an archive"), "is no image"),
        (here.write("rootfs.tar", base), "name its folder"),
    ):
        with pytest.raises(cerco.SandboxError, match=words):
            cerco.Sandbox(disposable=True, image=image)
        assert stored_files(here) == []


@pytest.mark.parametrize("image", ["rootfs", "saved.tar", "--help:1", "a:1 b", "", 7])
def test_a_mistyped_path_is_not_taken_for_a_reference(here, image):
    with pytest.raises(cerco.UsageError, match="image"):
        cerco.Sandbox(disposable=True, image=image)


@pytest.mark.parametrize("room", ["1M", "3M"], ids=["while fetching", "while unpacking"])
def test_a_full_disk_is_explained_and_left_as_it_was(desk, base, room):
    image = write_layout(desk.root / "layout", [base])
    small = desk.root / "small"
    small.mkdir()
    code = """
        said = refusal(lambda: disposable(image=image))
        assert "No space left" in said and "XDG_STATE_HOME" in said, said
        assert not [names for _, _, names in os.walk(os.environ["XDG_STATE_HOME"]) if names]
    """
    script = f'mount -t tmpfs -o size={room} none {small} && XDG_STATE_HOME={small} exec "$@"'
    command = harness_command(desk, code, image=str(image))
    result = desk.host("unshare", "-Urm", "sh", "-c", script, "sh", *command)
    assert result.returncode == 0, result.stderr
