"""The settings of Maven and Gradle."""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from cerco.core.host.paths import name_of, parent_of
from cerco.core.policy.dotfiles.copying import DotfileCopy, Table, is_listed

_REPOSITORY = "profiles.profile.*epositories.*epository"
_MAVEN = f"""
    offline interactiveMode pluginGroups.pluginGroup activeProfiles.activeProfile
    mirrors.mirror.id mirrors.mirror.url mirrors.mirror.mirrorOf* mirrors.mirror.layout
    mirrors.mirror.blocked profiles.profile.id profiles.profile.activation.activeByDefault
    profiles.profile.activation.jdk profiles.profile.activation.os.* {_REPOSITORY}.id
    {_REPOSITORY}.url {_REPOSITORY}.layout {_REPOSITORY}.releases.* {_REPOSITORY}.snapshots.*
"""
_GRADLE = """
    org?gradle?daemon org?gradle?parallel org?gradle?caching org?gradle?configuration-cache
    org?gradle?configureondemand org?gradle?workers?max org?gradle?console org?gradle?warning?mode
    org?gradle?java?home org?gradle?java?installations?* org?gradle?vfs?watch org?gradle?jvmargs
    android?useAndroidX kotlin?code?style
"""
_MEMORY_FLAG = r"(?<!\S)-(?:X(?:mx|ms|ss)|XX:Max\w+=)\d+\w?(?!\S)"
_STRING_OR_COMMENT = re.compile(r""""[^"\n]*"|'[^'\n]*'|//[^\n]*|/\*.*?(?:\*/|\Z)""", re.DOTALL)
_LOGIN_BLOCK = re.compile(
    r"\b(?:credentials|authentication)\s*(?:\([^()]*\)\s*)?\{(?:[^{}]|\{[^{}]*\})*+\}"
)
_BEFORE_MESSAGE = re.compile(r"\b(?:println|logger\.\w+)[ (]*\Z")
_BEFORE_NAME = re.compile(r"\b(?:name|allowInsecureProtocol)[ =(]*\Z")


def maven(copy: DotfileCopy) -> None:
    copy.files["settings.xml"] = maven_settings(copy)


def maven_settings(copy: DotfileCopy) -> str:
    """Maven takes the first mirror that matches, so the person's own file comes first."""
    whole = Element("settings")
    for source in reversed(copy.dotfile.sources):
        for section in _allowed_children(parse_xml(copy.text(source)), copy, ()):
            if (earlier := whole.find(section.tag)) is None:
                whole.append(section)
            else:
                earlier.extend(section)
    ElementTree.indent(whole)
    return ElementTree.tostring(whole, "us-ascii").decode() + "\n" if len(whole) else ""


def parse_xml(text: str) -> Element:
    """The tags lose their namespaces. A broken file gives an empty element."""
    try:
        root = ElementTree.fromstring(re.sub("[\udc80-\udcff]", "?", text).lstrip())
    except (ElementTree.ParseError, ValueError):
        return Element("settings")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def _allowed_children(parent: Element, copy: DotfileCopy, above: tuple[str, ...]) -> list[Element]:
    children = []
    for element in parent:
        path, kept = (*above, element.tag), Element(element.tag)
        if is_listed(path, _MAVEN):
            kept.text = copy.harmless((element.text or "").strip())
        elif is_listed(path, _MAVEN, or_above=True):
            kept.extend(_allowed_children(element, copy, path))
        if kept.text or len(kept):
            children.append(kept)
    return children


def gradle(copy: DotfileCopy) -> None:
    properties = copy.table(parse_properties, _GRADLE, ".properties")
    if flags := re.findall(_MEMORY_FLAG, properties.pop("org.gradle.jvmargs", "")):
        properties["org.gradle.jvmargs"] = " ".join(flags)
    copy.files["gradle.properties"] = "".join(f"{k}={v}\n" for k, v in properties.items())
    for source in copy.sources(".gradle", ".gradle.kts"):
        folder = "init.d/" if name_of(parent_of(source)) == "init.d" else ""
        copy.files[folder + name_of(source)] = mirror_script(copy.text(source), copy)


def parse_properties(text: str) -> Table:
    """The values keep their escapes."""
    joined = re.sub(r"\\\n[ \t]*", "", text)
    lines = re.findall(r"^[ \t]*([\w.-]+)[ \t]*[=: \t][ \t]*(.*)", joined, re.M)
    return {key: value.rstrip().rstrip("\\") for key, value in lines}


def mirror_script(script: str, copy: DotfileCopy) -> str:
    """An init script is the only place for a mirror, and it is a program. A secret in a program is
    in a string or a comment, so one is kept if, without its logins, comments and messages, all its
    strings are URLs or repositories' names."""
    strings: list[str] = []

    def set_aside(found: re.Match[str]) -> str:
        strings.append(found[0])
        return "" if found[0][0] == "/" else f"'{len(strings) - 1}'"

    pieces = _LOGIN_BLOCK.sub("", _STRING_OR_COMMENT.sub(set_aside, script)).split("'")
    for index in range(1, len(pieces), 2):
        if not pieces[index].isdecimal() or int(pieces[index]) >= len(strings):
            return ""
        string, before = strings[int(pieces[index])], pieces[index - 1][-40:]
        is_url = re.fullmatch(r".https?://\S+.", string)
        is_name = _BEFORE_NAME.search(before) and re.fullmatch(r".[\w -]{1,40}.", string)
        kept = copy.harmless(string[1:-1]) if is_url or is_name else None
        if kept is None and not _BEFORE_MESSAGE.search(before):
            return ""
        pieces[index] = f"{string[0]}{kept or ''}{string[0]}"
    # Groovy has strings between slashes too, and a password may be a number.
    has_other_text = re.search(r'[/"\0\ud800-\udfff]|\d{4}', "".join(pieces[::2]))
    return "" if has_other_text else "".join(pieces)
