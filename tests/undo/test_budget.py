"""What the default checkpoint leaves out, and what it never does."""

import os

import pytest

from cerco.undo import budget
from cerco.undo.remakeable import Remakeable
from cerco.undo.retention import size_of
from cerco.undo.scan_cache import load_scan_cache
from undo.trees import picture

TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"
EMPTY = "find . -mindepth 1 -delete"


def survivors(site, policy=""):
    """The files that come back after everything was deleted."""
    site.run(EMPTY, policy, checkpoint=None).undo()
    return set(site.sh("find . -name .git -prune -o -type f -printf '%P\\n'").split())


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(budget, "MOST_PATHS", 200)
    monkeypatch.setattr(budget, "MOST_BYTES", 1 << 20)
    monkeypatch.setattr(budget, "LARGEST_FILE", 300_000)


def test_only_what_can_be_made_again_is_left_out(site):
    kept = """.env notes/private.md dist/tracked.js dist/new.js build/source.c fake/CACHEDIR.TAG
        project/pyvenv.cfg project/main.py vendor/clone.c web/target"""
    made = "node_modules/a/b.js web/node_modules/c.js .venv/pyvenv.cfg .venv/lib/d.py"
    made += " src/__pycache__/e.pyc cache/f"
    for name in (*kept.split(), *made.split()):
        site.write(name)
    site.write("cache/CACHEDIR.TAG", TAG)
    site.write(".gitignore", ".env\nnotes/\nnode_modules\n/dist\nvendor\ntarget\n")
    site.sh("git init -q; git add -f dist/tracked.js; git init -q vendor")
    site.write(".git/refs/heads/target/fix")
    assert survivors(site) == {*kept.split(), ".gitignore"}
    assert (site.ws / ".git/refs/heads/target/fix").exists()


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_tracked_file_is_found_in_each_format_of_the_index(own_site, version):
    for name in ("a/buildings", "a/build/deep/kept", "b/build/made", "a/" + "x" * 200):
        own_site.write(name)
    own_site.sh(f"git init -q; git add a; git update-index --index-version {version}")
    judge = Remakeable(str(own_site.ws))
    assert (judge.is_tracked(b"a/build"), judge.is_tracked(b"b/build")) == (True, False)


@pytest.mark.parametrize(
    "text",
    [
        "build",
        "/build/",
        "a/build\r\n",
        "\ufeffbuild/  \n",
        "**/b/build",
        "a/**/build/",
        "*/build",
        "[Bb]uil?",
        "[^b]uild",
        "b*d\n!a/build",
        "a/\n!a/build",
        "*\n!*/",
        "#build",
        "a/*",
    ],
)
def test_folders_are_ignored_as_git_ignores_them(own_site, text):
    folders = ["build", "a/build", "a/b/build", "c/build", "c/inner/build"]
    own_site.sh(f"git init -q; mkdir -p {' '.join(folders)}; git init -q c/inner")
    own_site.write(".gitignore", text)
    own_site.write("c/.gitignore", "!/build\n")
    by_git = own_site.sh(f"git check-ignore {' '.join(folders[:-1])} || true").split()
    judge = Remakeable(str(own_site.ws))
    assert [each for each in folders if judge.is_ignored(each.encode())] == by_git


@pytest.mark.parametrize(
    ("script", "is_current"),
    [
        ("touch a/b/lock; rm a/b/lock", True),
        ("touch a/b/new", False),
        ("rm a/b/file", False),
        ("chmod 700 a/b", False),
        ("chmod 711 .", False),
        ("mv a/b a/c; ln -s c a/b; mv a/c ../c; ln -sfn ../../c a/b", False),
        ("mv a/b ../old; cp -a ../old a/b", False),
        ("touch -r a/b/file ../t; echo TEXT > a/b/file; touch -r ../t a/b/file", False),
        ("touch env/main.py", False),
    ],
)
def test_the_quick_check_passes_over_a_touched_folder_and_nothing_else(
    own_site, script, is_current
):
    for name in ("a/b/file", "env/pyvenv.cfg"):
        own_site.write(name)
    own_site.sh("sleep 0.03")
    own_site.run("true", checkpoint=None)
    own_site.sh(script)
    assert load_scan_cache(own_site.store).is_current(str(own_site.ws)) == is_current


def test_a_run_cannot_change_what_is_covered(own_site):
    for name in ("src/main.py", "build/made"):
        own_site.write(name)
    own_site.write(".gitignore", "build\n")
    original = picture(own_site.ws)
    script = f"rm .gitignore src/main.py; printf '{TAG}' > src/CACHEDIR.TAG"
    changes = own_site.run(script, checkpoint=None)
    assert [each.path for each in changes] == [".gitignore", "src/CACHEDIR.TAG", "src/main.py"]
    changes.undo()
    assert picture(own_site.ws) == original


def test_a_folder_that_is_no_longer_ignored_is_covered_from_the_next_run(own_site):
    own_site.write("build/source.c")
    own_site.write(".gitignore", "build\n")
    own_site.run("rm .gitignore; sleep 0.03", checkpoint=None)
    assert survivors(own_site) == {"build/source.c"}


def test_a_new_folder_goes_with_its_caches_and_those_can_come_back(own_site):
    script = "mkdir -p pkg/__pycache__; touch pkg/a.py pkg/__pycache__/a.pyc"
    changes = own_site.run(script, checkpoint=None)
    made = picture(own_site.ws)
    undone = changes.undo()
    assert os.listdir(own_site.ws) == []
    undone.undo()
    assert picture(own_site.ws) == made


def test_the_heaviest_parts_go_and_the_source_stays(small_budget, own_site):
    source = {f"src/{'deep/' * 6}{number}.py" for number in range(40)} | {"data/README"}
    for name in source:
        own_site.write(name)
    for number in range(300):
        own_site.write(f"data/images/{number % 30}/{number}.png")
    for number in range(8):
        own_site.write(f"models/{number}", os.urandom(200_000))
    own_site.write("film", os.urandom(400_000))
    own_site.write(".git/objects/pack/large.pack", os.urandom(2 << 20))
    assert survivors(own_site) == source
    assert (own_site.ws / ".git/objects/pack/large.pack").stat().st_size == 2 << 20
    assert "is too large (film, data/images, models)" in own_site.lines[0]
    assert own_site.lines[1].endswith("too large to have been recorded: data/images, film, models")


def test_too_many_bytes_do_not_cost_a_folder_of_many_small_files(small_budget, own_site):
    source = {own_site.write(f"src/{number}").name for number in range(150)}
    for number in range(6):
        own_site.write(f"blob{number}", os.urandom(200_000))
    found = survivors(own_site)
    assert {f"src/{name}" for name in source} <= found
    assert len(found) == 155


def test_a_workspace_of_too_many_loose_files_keeps_what_fits(monkeypatch, own_site):
    monkeypatch.setattr(budget, "MOST_PATHS", 1100)
    own_site.sh("seq 1500 | xargs touch")
    assert 1090 < len(survivors(own_site)) <= 1100


def test_a_folder_that_has_shrunk_is_covered_again(small_budget, own_site):
    own_site.sh("mkdir data; cd data; seq 300 | xargs touch")
    assert not own_site.run("rm data/??*; sleep 0.03", checkpoint=None)
    assert len(survivors(own_site)) == 9


def test_what_git_ignores_has_less_room(small_budget, own_site):
    own_site.write(".gitignore", "logs\n")
    for number in range(50):
        own_site.write(f"logs/{number}")
        own_site.write(f"src/{number}")
    assert {path.partition("/")[0] for path in survivors(own_site)} == {".gitignore", "src"}


def test_what_a_run_adds_beyond_the_budget_is_left_and_named(small_budget, own_site):
    own_site.write("data/mine")
    grown = own_site.write("grown")
    script = """
        head -c 400000 /dev/urandom > grown; mkdir new; head -c 900000 /dev/urandom > new/download
        touch new/small; cd data; rm mine; seq 500 | xargs touch
    """
    changes = own_site.run(script, checkpoint=None)
    assert "is too large (new/download)" in own_site.lines[0]
    changes.undo()
    assert (grown.read_text(), os.listdir(own_site.ws / "new")) == ("text\n", ["download"])
    assert (own_site.ws / "data/mine").exists()
    assert size_of(own_site.store) < 500_000


def test_a_size_limit_shrinks_the_default_instead_of_stopping_it(own_site):
    own_site.write("large", os.urandom(3 << 20))
    own_site.write("small")
    assert survivors(own_site, '[changes]\nmax_size = "2MiB"') == {"small"}
