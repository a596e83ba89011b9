"""The file rules of a profile.

The last statement that matches wins, so rules go from shallow to deep. But a statement on a single
operation beats any on its family (`file-write*`), wherever it stands; so every grant and every deny
names the same families, and a single operation appears only where it is meant to beat them all.
"""

from collections.abc import Iterator
from itertools import groupby

from cerco.backends.macos.patterns import expression
from cerco.backends.macos.sbpl import SbplFilter, Statement, allow, constants, deny, exactly, tree
from cerco.core.host.disk import Disk
from cerco.core.host.paths import ancestors, child_of
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import Rule
from cerco.requests.wire import FIFO

READ = "file-read* file-map-executable process-exec*"
# A hard link or a clone would give a file a new path, under other rules.
WRITE = "file-write* file-link file-clone"
RENAME = "file-write-create file-write-unlink"
_DEVICE = "file-read* file-write* file-ioctl"

# Numbers from sys/ttycom.h and sys/filio.h: a name that an older compiler lacks fails the profile.
_TIOCSTI = 0x80017472
# FIONBIO and FIOASYNC, which fcntl(F_SETFL) issues on any file; FIONREAD; FIODTYPE, for isatty.
_ON_ANY_FILE = (0x8004667E, 0x8004667D, 0x4004667F, 0x4004667A)

_DEVICES = "/dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx"
# The kernel gives this extension for the terminals that the sandbox itself has opened.
_OWN_TERMINALS = '(require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty"))'
# What the loader and the C library open in every process. Only a written rule hides these.
SYSTEM_FOLDERS = (
    "/System/Library",
    "/System/Cryptexes",
    "/System/Volumes/Preboot/Cryptexes",
    "/Library/Apple",
    "/private/var/db/DarwinDirectory/local/recordStore.data",
    "/private/var/db/dyld",
    "/private/var/db/timezone",
    "/private/var/select",
)


def policy_statements(perimeter: Perimeter, disk: Disk) -> list[Statement]:
    table = perimeter.rules
    hidden = [
        path for path in SYSTEM_FOLDERS if table.governing(path).name in ("default", "strict")
    ]
    rules = [*table, *(Rule(path, "read", "toolchain") for path in hidden)]
    # Rules of one depth never overlap, unless they differ only in case: then the strictest wins.
    rules.sort(key=_rank)
    found: list[Statement] = []
    for (_, strictness), group in groupby(rules, key=_rank):
        paths = [tree(rule.path) for rule in group]
        if strictness == 0:
            found += allow(f"{READ} {WRITE}", paths)
        elif strictness == 1:
            found += [*allow(READ, paths), *deny(WRITE, paths)]
        else:
            found += deny(f"{READ} {WRITE}", paths)
    # The loader opens the root, and `ttyname` lists /dev.
    found += allow("file-read*", constants("literal", "/ /dev"))
    found += allow(_DEVICE, constants("literal", _DEVICES))
    # Not file-write*: a change of mode there could reach a file that was opened only to be read.
    found += allow("file-read* file-write-data", constants("subpath", "/dev/fd"))
    found += allow(
        _DEVICE, [SbplFilter(_OWN_TERMINALS), *(exactly(d.path) for d in perimeter.devices)]
    )
    globs = [SbplFilter("(regex {})", expression(glob)) for glob in perimeter.globs]
    found += deny(f"{READ} {WRITE}", globs)
    return found + deny(RENAME, map(exactly, sorted(pinned_names(perimeter, disk))))


def own_statements(writable: list[str], shared: str, terminal: str | None) -> list[Statement]:
    """Cerco's own places for this sandbox. They lie in hidden folders, so they come last."""
    return [
        *allow(f"{READ} {WRITE}", map(tree, writable)),
        *deny(RENAME, map(exactly, writable)),
        *allow(READ, [tree(shared)]),
        *allow("file-write-data", [exactly(f"{shared}/{FIFO}")]),
        *allow(_DEVICE, [exactly(terminal)] if terminal else []),
        # Looking up a path needs these on each folder and link along it. They show no content.
        Statement("allow", "file-read-metadata file-test-existence"),
        *allow("file-ioctl", map(_ioctl, _ON_ANY_FILE)),
        *deny("file-ioctl", [_ioctl(_TIOCSTI)]),
        # The clone of a folder takes all that it holds, with no check of the files in it.
        *deny("file-clone", [SbplFilter("(vnode-type DIRECTORY)")]),
    ]


def pinned_names(perimeter: Perimeter, disk: Disk) -> set[str]:
    """Returns the writable names that may be neither made nor removed, as rules bind only paths.

    Renaming a folder would carry what it holds out from under its rules, or bring something in.
    `mkdir` cannot be allowed alone, because to Seatbelt moving a prepared folder into place is the
    same operation. Nor can what arrives be quarantined, as on Linux and Windows, because a command
    could make its files immovable with `chflags`.
    """
    rules = perimeter.rules
    links = [*perimeter.protected_links, *_repositories_to_be(perimeter, disk)]
    guarded = [*links, *(rule.path for rule in rules if rule.level != "write")]
    # Replaced by a link, a granted path would lead a later run's grant elsewhere.
    roots = [r.path for r in rules if r.level == "write" and rules.above(r.path).level != "write"]
    names = {*links, *roots, *(folder for path in guarded for folder in ancestors(path))}
    return {name for name in names if name != "/" and rules.is_writable(name)}


def _repositories_to_be(perimeter: Perimeter, disk: Disk) -> Iterator[str]:
    """Names that would make a new repository, with a config that nothing here could judge."""
    for path in (*perimeter.git_roots, child_of(perimeter.workspace, "HEAD")):
        if not disk.entry(path).exists and not perimeter.rules.at(path):
            yield path


def _ioctl(number: int) -> SbplFilter:
    return SbplFilter(f"(ioctl-command {number})")


def _rank(rule: Rule) -> tuple[int, int]:
    """A private folder has no stand-in at its own path, so it is simply hidden."""
    return rule.path.rstrip("/").count("/"), {"write": 0, "read": 1}.get(rule.level, 2)
