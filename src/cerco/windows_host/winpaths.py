r"""Windows paths as Cerco holds them, so that one rule table serves every system.

    C:\Users\ana             /C:/Users/ana
    \\server\share\notes     /UNC:/server/share/notes

"/" is the parent of every drive and share. No file's name has a colon, so neither form can be
mistaken for a folder. Nothing here touches the disk: `Disk` settles case, short names and links.
"""

_SHARES = "/UNC:"
_LITERAL_PREFIXES = ("//?/", "/??/")
_THIS_MACHINE = ("localhost", "127.0.0.1")
_LONGEST_PLAIN = 247  # MAX_PATH, less the room that Windows keeps for a short name
_DEVICES = frozenset(
    ["CON", "PRN", "AUX", "NUL", *(f"{port}{n}" for port in ("COM", "LPT") for n in range(1, 10))]
)


def is_internal(path: str) -> bool:
    """Whether it is on a drive or a share, and in Cerco's form."""
    top = path[1:].partition("/")[0]
    return path.startswith("/") and (top == _SHARES[1:] or _is_drive(top)) and "\\" not in path


def is_share(path: str) -> bool:
    return path.startswith(_SHARES + "/")


def is_another_share(path: str, than: str) -> bool:
    """To look at such a path, Windows logs in to its server with the user's credentials."""
    return is_share(path) and root_of(path).lower() != root_of(than).lower()


def names_another_share(written: str, than: str) -> bool:
    """The same for a path as a file has it written."""
    try:
        return is_another_share(internal(written), than)
    except ValueError:
        return False  # it names no file, so nothing will look at it


def root_of(path: str) -> str:
    """The drive or share that an internal path is on."""
    return "/".join(path.split("/")[: 4 if is_share(path) else 2])


def internal(path: str) -> str:
    """Cerco's form of a path, read as Windows reads it. Raises ValueError if it names no file.

    A path with no drive only gets its names put right. A stream stands for its file.
    """
    if is_internal(path):
        return path if is_share(path) else path[:2].upper() + path[2:]
    text = path.replace("\\", "/")
    is_literal = text.startswith(_LITERAL_PREFIXES)
    if is_literal or text.startswith("//./"):
        text = text[4:]
        if text[:4].upper() == "UNC/":
            text = "/" + text[3:]
        elif not _is_drive(text.partition("/")[0]):
            raise ValueError("it names a device; write a path with a drive letter")
    root, rest = _split_root(text)
    names: list[str] = []
    for name in rest.split("/"):
        if name == ".." and (root or names) and names[-1:] != [".."] and (root or names != ["~"]):
            del names[-1:]  # Windows does this before it looks for links
        elif name == ".." or (
            name := name.partition(":")[0] if is_literal else name.partition(":")[0].rstrip(". ")
        ):
            names.append(name)
    if names[:1] == ["~"] and not root and not text.startswith("~"):
        names.insert(0, ".")  # a file of that name, not the home folder
    if root == "/":
        return root + "/".join(names)
    return "/".join([root, *names] if root else names) or ("." if path else "")


def _split_root(text: str) -> tuple[str, str]:
    if text.startswith("//"):
        server, share, rest = [*text[2:].split("/", 2), "", ""][:3]
        if not server or not share:
            raise ValueError("name both the server and the share, as in //server/share")
        if server.lower() in _THIS_MACHINE and share[1:] == "$" and _is_drive(share[0] + ":"):
            return f"/{share[0].upper()}:", rest
        return f"{_SHARES}/{server.lower()}/{share.lower()}", rest
    if _is_drive(text[:2]):
        if text[2:3] not in ("", "/"):
            raise ValueError(f"put a slash after {text[:2]}, or it depends on the current folder")
        return "/" + text[:2].upper(), text[2:]
    return ("/" if text.startswith("/") else ""), text


def _is_drive(name: str) -> bool:
    return len(name) == 2 and name[1] == ":" and name[0].isascii() and name[0].isalpha()


def written(path: str) -> str:
    """An internal path as a policy would have it: C:/Users/ana. Other text is left alone."""
    if not is_internal(path):
        return path
    if is_share(path):
        return "/" + path.removeprefix(_SHARES)
    return path[1:] if path.count("/") > 1 else path[1:] + "/"


def literal(path: str) -> str:
    r"""An internal path after \\?\, where Windows takes each name as it stands, at any length."""
    rest = "UNC" + path.removeprefix(_SHARES) if is_share(path) else path[1:]
    return "\\\\?\\" + (rest + "/" if path == root_of(path) else rest).replace("/", "\\")


def native(path: str) -> str:
    """An internal path as Windows takes it: in the usual form, unless that would change it."""
    is_misread = any(
        name.endswith((".", " ")) or name.partition(".")[0].rstrip().upper() in _DEVICES
        for name in path.split("/")
        if name not in (".", "..")
    )
    if is_internal(path) and (is_misread or len(path) > _LONGEST_PLAIN):
        return literal(path)
    return written(path).replace("/", "\\")
