"""What the tools take and give. The JSON Schemas that a client sees are made from these."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from cerco.requests.grant import Operation

DEFAULT_READ, LARGEST_READ = 32_000, 256_000
LONGEST_WAIT = 300
_FARTHEST = 1 << 53

Encoding = Literal["utf-8", "base64"]


def _name(description: str) -> Meta:
    return Meta(description=description, max_length=4096)


Path = Annotated[str, _name("Absolute, or relative to the workspace. ~ is the home folder.")]


class Arguments(Struct, forbid_unknown_fields=True):
    """An unknown argument is refused, so that none can seem to have switched something off."""


class Run(Arguments):
    command: Annotated[
        str | list[str], Meta(description="A shell command line, or a program and its arguments.")
    ]
    cwd: Annotated[str, _name("The folder to start in. By default, the workspace.")] = "."
    stdin: Annotated[str, Meta(description="The command's input.")] = ""
    timeout: Annotated[
        float, Meta(description="Seconds, at most the policy's. 0 for the default.", ge=0, le=86400)
    ] = 0


class ReadFile(Arguments):
    path: Path
    offset: Annotated[
        int,
        Meta(description="In bytes. Below zero, from the end.", ge=-_FARTHEST, le=_FARTHEST),
    ] = 0
    limit: Annotated[int, Meta(description="In bytes.", ge=1, le=LARGEST_READ)] = DEFAULT_READ
    encoding: Encoding = "utf-8"


class WriteFile(Arguments):
    path: Path
    content: str
    encoding: Encoding = "utf-8"


class EditFile(Arguments):
    path: Path
    old: Annotated[str, Meta(description="The exact text to replace.", min_length=1)]
    new: str
    replace_all: Annotated[bool, Meta(description="Otherwise it must occur only once.")] = False


class Explain(Arguments):
    operation: Literal["read", "write", "connect", "exec"]
    target: Annotated[str, _name("A path, a program, HOST[:PORT] or a URL.")]


class RequestAccess(Arguments):
    operation: Operation | msgspec.UnsetType = msgspec.UNSET
    target: Annotated[str, _name("A path, HOST[:PORT], a URL or a socket's path.")] = ""
    why: Annotated[str, Meta(description="What you need it for. A person reads this.")] = ""
    id: Annotated[str, _name("Of an earlier request, in place of the three above.")] = ""
    wait: Annotated[
        float, Meta(description="Seconds to wait for the answer.", ge=0, le=LONGEST_WAIT)
    ] = 0


class Ask(Struct):
    """Arguments for request_access, which also needs a `why`."""

    operation: Operation
    target: str


class ShownDenial(Struct):
    kind: str
    operation: str
    target: str
    rule: str
    reason: str
    count: int
    program: str | None
    inferred: bool
    request_access: Ask | None
    advice: str


class Answer(Struct, kw_only=True):
    denials: list[ShownDenial] = []
    notes: list[str] = []

    @property
    def is_error(self) -> bool:
        return False

    def text(self) -> str:
        """For a client that shows the model no structured content."""
        raise NotImplementedError


class Failed(Answer):
    error: str

    @property
    def is_error(self) -> bool:
        return True

    def text(self) -> str:
        return f"Error: {self.error}"


class Ran(Answer):
    exit_code: int
    stdout: str
    stderr: str
    stdout_bytes_cut: int
    stderr_bytes_cut: int
    limit_hit: str | None

    @property
    def is_error(self) -> bool:
        return self.exit_code != 0

    def text(self) -> str:
        streams = (("stdout", self.stdout), ("stderr", self.stderr))
        shown = [f"{name}:\n" + text.removesuffix("\n") for name, text in streams if text]
        return "\n".join([f"exit code: {self.exit_code}", *shown])


class Read(Answer):
    content: str
    encoding: Encoding
    size: int
    offset: int
    next_offset: int | None

    def text(self) -> str:
        return self.content


class Picture(Read, dict=True):
    """The picture goes in a block of its own, so `content` is empty."""

    def showing(self, data: bytes, media_type: str) -> "Picture":
        self.data, self.media_type = data, media_type
        return self


class Edited(Answer):
    replacements: int

    def text(self) -> str:
        return f"Replaced it in {self.replacements} place{'s' * (self.replacements != 1)}."


class Written(Answer):
    bytes: int

    def text(self) -> str:
        return f"Wrote {self.bytes} bytes."


class Explained(Answer):
    allowed: bool
    rule: str
    reason: str

    def text(self) -> str:
        return f"{'allowed' if self.allowed else 'denied'} (rule {self.rule}: {self.reason})"


class Requested(Answer):
    status: Literal["allowed", "pending", "approved", "rejected", "refused", "expired"]
    granted: bool
    id: str | None
    message: str

    def text(self) -> str:
        return self.message


def schema_of(shape: type[Struct]) -> dict[str, Any]:
    """With every reference written out, as some models' APIs follow none."""
    _, parts = msgspec.json.schema_components([shape], ref_template="{name}")

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return [inlined(each) for each in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inlined(parts[node["$ref"]])
        typed = {"type": "string"} if "enum" in node else {}
        return typed | {key: inlined(value) for key, value in node.items() if key != "title"}

    schema: dict[str, Any] = inlined(parts[shape.__name__])
    return schema
