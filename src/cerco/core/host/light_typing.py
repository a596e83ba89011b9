"""The names of `typing` that the modules of a run need, without the cost of the real ones.

`cerco run` defines some sixty named tuples. `typing.NamedTuple` compiles a function for each and
checks every field's type. With the import of `typing` itself, that was a ninth of the whole run.
Type checkers see the real names, and a test holds this `NamedTuple` to the real one's behaviour.

A module that a run does not load should use `typing`. So must a type that msgspec is to read.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any as Any
    from typing import Literal as Literal
    from typing import NamedTuple as NamedTuple
    from typing import Protocol as Protocol
else:
    from _collections import _tuplegetter
    from functools import cache
    from types import FunctionType

    Any = Protocol = object

    class Literal:
        def __class_getitem__(cls, values):
            return str  # as all of Cerco's are

    class _Fields(tuple):
        """The methods that every named tuple has."""

        __slots__ = ()

        @classmethod
        def _make(cls, values):
            return cls(*values)

        def _replace(self, /, **changes):
            changed = tuple.__new__(type(self), map(changes.pop, self._fields, self))
            if changes:
                raise ValueError(f"Got unexpected field names: {list(changes)!r}")
            return changed

        __replace__ = _replace

        def _asdict(self):
            return dict(zip(self._fields, self, strict=True))

        def __getnewargs__(self):
            return tuple(self)

        def __repr__(self):
            fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
            return f"{type(self).__name__}({fields})"

    @cache
    def _constructor(count):
        """The code is compiled once for each number of fields. A class renames its arguments."""
        names = "".join(f"_{number}, " for number in range(count))
        return eval(f"lambda _cls, {names}: _new(_cls, ({names}))").__code__

    class _Maker(type):
        def __new__(cls, name, _bases, body):
            made = type(name, (_Fields,), {**body, "__slots__": ()})
            made._fields = made.__match_args__ = fields = tuple(made.__annotations__)
            made._field_defaults = {field: body[field] for field in fields if field in body}
            for field in fields[len(fields) - len(made._field_defaults) :]:
                if field not in body:
                    raise TypeError(f"{name}.{field} follows a field with a default, so needs one")
            code = _constructor(len(fields)).replace(co_varnames=("_cls", *fields))
            defaults = tuple(made._field_defaults.values())
            made.__new__ = FunctionType(code, {"_new": tuple.__new__}, "__new__", defaults)
            for number, field in enumerate(fields):
                setattr(made, field, _tuplegetter(number, None))
            return made

    NamedTuple = type.__new__(_Maker, "NamedTuple", (), {})
