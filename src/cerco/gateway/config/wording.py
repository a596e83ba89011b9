"""What the gateway itself says to people, in the language that the operator sets."""

import functools
import re
import tomllib
from collections.abc import Mapping
from importlib import resources

from cerco.core.host.text import did_you_mean, quoted
from cerco.core.policy.shape import InvalidError

PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")

Phrases = Mapping[str, Mapping[str, str]]  # by language, then by name


class Wording:
    def __init__(self, language: str, own: Phrases) -> None:
        self.language = language
        self.phrases = {**_built_in().get(language, {}), **own.get(language, {})}

    def __call__(self, phrase: str, /, **values: object) -> str:
        return PLACEHOLDER.sub(lambda found: str(values[found[1]]), self.phrases[phrase])


def check_phrases(own: Phrases) -> None:
    english = _built_in()["en"]
    for language, phrases in own.items():
        for name, text in phrases.items():
            key = ("phrases", language, name)
            if name not in english:
                raise InvalidError(key, f"is not a phrase. {did_you_mean(name, list(english))}")
            wanted = set(PLACEHOLDER.findall(english[name]))
            if set(PLACEHOLDER.findall(text)) != wanted or not text.strip():
                blanks = ", ".join(f"{{{each}}}" for each in sorted(wanted)) or "no {blank}"
                raise InvalidError(key, f"must be text with {blanks}.")
        missing = [name for name in english if name not in Wording(language, own).phrases]
        if missing:
            raise InvalidError(("phrases", language), f"lacks {', '.join(missing)}. Add them.")


def check_language(language: str, own: Phrases) -> None:
    if language not in (known := [*_built_in(), *own]):
        raise InvalidError(
            ("language",),
            f"cannot be {quoted(language)}. Choose from {', '.join(known)}, or add its phrases "
            f"to gateway.toml under [phrases.{language}].",
        )


@functools.cache
def _built_in() -> Phrases:
    file = resources.files("cerco.gateway.config") / "phrases.toml"
    return tomllib.loads(file.read_text(encoding="utf-8"))
