"""The stand-in for `typing.NamedTuple` must behave as the real one does."""

import copy
import inspect
import pickle
import typing

import msgspec
import pytest

import cerco
from cerco.core.host import light_typing


class Light(light_typing.NamedTuple):
    """A point."""

    x: int
    label: "str | None" = None

    @property
    def doubled(self):
        return 2 * self.x


class Real(typing.NamedTuple):
    """A point."""

    x: int
    label: "str | None" = None

    @property
    def doubled(self):
        return 2 * self.x


def matched(kind):
    match kind(1, "a"):
        case kind(x, label):
            return x, label


USES = {
    "by position": lambda kind: kind(1, "a"),
    "by name": lambda kind: kind(label="a", x=1),
    "a default": lambda kind: kind(1),
    "a missing field": lambda kind: kind(),
    "too many": lambda kind: kind(1, 2, 3),
    "an unknown field": lambda kind: kind(1, y=2),
    "fields": lambda kind: (kind(1, "a").x, kind(1, "a").label, kind(4).doubled),
    "assigning": lambda kind: setattr(kind(1), "x", 2),
    "a new attribute": lambda kind: setattr(kind(1), "y", 2),
    "replace": lambda kind: kind(1)._replace(label="b"),
    "make": lambda kind: kind._make(iter([1, "a"])),
    "as a dict": lambda kind: kind(1)._asdict(),
    "the class": lambda kind: (kind._fields, kind._field_defaults, kind.__doc__),
    "hints": typing.get_type_hints,
    "parameters": lambda kind: [*inspect.signature(kind).parameters],
    "equality": lambda kind: (kind(1) == (1, None), hash(kind(1)) == hash((1, None))),
    "copies": lambda kind: copy.deepcopy(kind(1, "a")),
    "pickles": lambda kind: pickle.loads(pickle.dumps(kind(1, "a"))),
    "msgspec": lambda kind: msgspec.json.decode(msgspec.json.encode(kind(1)), type=kind),
    "match": matched,
}


def outcome(use, kind):
    try:
        return repr(use(kind)).replace(kind.__name__, "")
    except (TypeError, AttributeError) as error:
        return type(error)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_behaves_as_the_real_one(use):
    assert outcome(use, Light) == outcome(use, Real)


def test_an_unknown_field_is_not_replaced_in_silence():
    with pytest.raises(ValueError, match="'y'"):
        Light(1)._replace(y=2)


def test_a_field_without_a_default_cannot_follow_one_with():
    with pytest.raises(TypeError, match="second"):

        class Wrong(light_typing.NamedTuple):
            first: int = 0
            second: int


def test_a_public_tuple_with_a_literal_can_be_introspected():
    assert typing.get_type_hints(cerco.Coverage)["level"] is str


@pytest.mark.parametrize("flags", [(), ("--no-checkpoint",), ("--write", ".")])
def test_a_run_does_not_load_typing(bubblewrap_desk, flags):
    d = bubblewrap_desk
    d.sh("true")
    python, *words = d.command("run", *flags, "--", "true")
    run = d.host(python, "-X", "importtime", *words)
    loaded = [line.split()[-1] for line in run.stderr.splitlines()]
    assert (run.returncode, "cerco.api.session" in loaded, "typing" in loaded) == (0, True, False)
