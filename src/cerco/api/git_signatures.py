"""The host's side of `git-sign`: which key signs, and the public keys that check a signature.

Signatures are checked inside, with copies of public keys, so that no program on the host parses a
signature that the agent made up.
"""

import contextlib
import os
import re
import shlex
import tempfile
from collections.abc import Iterator

from cerco.api.git_programs import HostPrograms
from cerco.core.git.gitconfig import file_named_by
from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small
from cerco.core.policy.loader.git_keys import GitSettings
from cerco.core.policy.loader.view import may_take
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import PolicyError

KEY_COMMAND = "gpg.ssh.defaultkeycommand"
_SIGNERS, _REVOKED = "gpg.ssh.allowedsignersfile", "gpg.ssh.revocationfile"
_PUBLIC_KEY = r"(?:ssh|ecdsa|sk)-[\w@.-]+[ \t]+AAAA[A-Za-z0-9+/=]+"
_FIELD = r'(?:"[^"\n]*"|[^\s"])++[ \t]+'
# What is copied of a line in each list, in the formats of ssh-keygen(1). Comments stay outside.
_ENTRIES = {
    _SIGNERS: rf"(?m)^[ \t]*+(?!#)(?:{_FIELD}){{1,2}}{_PUBLIC_KEY}",
    _REVOKED: rf"(?m)^[ \t]*{_PUBLIC_KEY}",
}
_KRL_MAGIC = b"SSHKRL\n\0"  # begins ssh-keygen's binary list of revoked keys
_LARGEST_LIST = 1 << 20


class Signatures:
    def __init__(self, perimeter: Perimeter, settings: GitSettings, programs: HostPrograms) -> None:
        self._perimeter, self._settings, self._programs = perimeter, settings, programs
        self._default_keys: set[str] = set()  # those that the person's command has named

    def signing_key(self) -> str | None:
        """The key to name to git inside, whose private home may have no copy of the setting."""
        keys = self._settings.values("user.signingkey")
        if self._settings.values(KEY_COMMAND) and not self._settings.is_certain("user.signingkey"):
            return None  # a key that is meant for other repositories would outweigh the command
        return keys[-1] if keys and (len(set(keys)) == 1 or " " in keys[-1]) else None

    @contextlib.contextmanager
    def signer(self, program: str, asked: str) -> Iterator[list[str]]:
        """Git inside picks among the person's keys, as it knows which of their includes apply."""
        keys = self._settings.values("user.signingkey")
        named = (each for each in keys if asked in (each, self._expanded(each), _literal(each)))
        key = next(named, keys[-1] if keys else "")
        if program == "gpg":
            # Without a key, git would name the committer, whom the agent can choose.
            yield [self._gpg(), "--status-fd=2", "-bsa", *(("-u", key) if key else ())]
            return
        if asked in self._default_keys:
            key = asked
        key = key or self.default_key()
        keygen = self._programs.find([program, *self._settings.values("gpg.ssh.program")][-1])
        argv = [keygen, "-Y", "sign", "-n", "git"]
        if not key.startswith(("key::", "ssh-")):
            yield [*argv, "-f", self._expanded(key)]
            return
        with tempfile.NamedTemporaryFile("w", dir=self._perimeter.state_folder) as public:
            print(key.removeprefix("key::"), file=public, flush=True)
            yield [*argv, "-f", public.name]

    def default_key(self) -> str:
        """Runs the person's command as git does: without a shell, and for its first line."""
        command = self._settings.value_here(KEY_COMMAND)
        try:
            words = shlex.split(command)
        except ValueError:
            words = []
        if not words:
            raise PolicyError(
                "there is no key to sign with. Set user.signingkey outside the sandbox."
            )
        self._programs.check_command(command)
        printed = self._programs.output([self._programs.find(words[0]), *words[1:]])
        key = _literal(os.fsdecode(printed))
        if not key:
            raise PolicyError(
                "gpg.ssh.defaultKeyCommand gave no public key outside the sandbox. Add your key "
                "to your ssh agent, or set user.signingkey there."
            )
        self._default_keys.add(key)
        return key

    def gpg_public_key(self, key_id: str) -> bytes:
        """A line with the key's ID if the person's gpg holds it to be valid, and then the key.

        Only a key whose ID the sandbox already knows is given, since the whole keyring would tell
        whom the person writes to. Empty if there is no such key.
        """
        if not re.fullmatch(r"[0-9A-F]{16}", key_id):
            raise PolicyError("that is not the ID of a key.")
        gpg = [self._gpg(), "--batch"]
        listing = self._programs.output([*gpg, "--with-colons", "--list-keys", f"0x{key_id}"])
        found = re.search(rb"(?m)^pub:([^:]*):\d*:\d*:(\w+):.*\nfpr:+([0-9A-F]+):", listing)
        if not found:
            return b""
        validity, primary_id, fingerprint = found.groups()
        export = ["--no-armor", "--export-options", "no-export-attributes", "--export"]
        key = self._programs.output([*gpg, *export, fingerprint.decode()])
        is_valid = validity in (b"f", b"u")  # fully or ultimately
        return (primary_id if is_valid else b"") + b"\n" + key

    def ssh_lists(self) -> dict[str, bytes | str]:
        """For each setting whose list git would not find inside, a copy or another path to it."""
        lists: dict[str, bytes | str] = {}
        for name in (_REVOKED, _SIGNERS):
            path = self._expanded(file_named_by(self._settings.value_here(name)))
            if not path.startswith("/") or not os.path.exists(path):
                continue
            real, links = Disk().resolve(path)
            if self._perimeter.rules.governing(real).is_readable:
                lists |= {name: real} if links else {}
            elif (copy := self._public_part(name, path)) is not None:
                lists[name] = copy
            else:
                break  # with the signers alone, a revoked key's signature would pass as good
        return lists

    def _public_part(self, name: str, path: str) -> bytes | None:
        """The list is often in ~/.ssh, so only what is plainly a public key is taken from it."""
        if not may_take(self._perimeter, path):
            return None
        try:
            content = read_small(os.path.realpath(path), _LARGEST_LIST)
        except OSError:
            return None
        if name == _REVOKED and content.startswith(_KRL_MAGIC):
            return content
        return b"".join(each + b"\n" for each in re.findall(_ENTRIES[name].encode(), content))

    def _gpg(self) -> str:
        named = self._settings.values("gpg.program", "gpg.openpgp.program")
        return self._programs.find(named[-1] if named else "gpg")

    def _expanded(self, path: str) -> str:
        return self._perimeter.home + path[1:] if path.startswith("~/") else path


def _literal(text: str) -> str | None:
    """The public key that `text` begins with, spelt as the script inside asks for it."""
    found = re.match(rf"(?:key::)?({_PUBLIC_KEY})", text)
    return "key::" + " ".join(found[1].split()) if found else None
