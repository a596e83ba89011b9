"""Adding what the presets for coding agents grant: a key or log-in kept outside, and its hosts."""

import re
from collections.abc import Iterable, Mapping, Sequence

from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small
from cerco.core.host.folders import Host
from cerco.core.host.text import decoded
from cerco.core.policy.agents import AGENTS, ApiKey, placeholder_of
from cerco.core.policy.loader.network import with_network
from cerco.core.policy.loader.view import may_take
from cerco.core.policy.logins import LOGINS, read_login
from cerco.core.policy.network import Credential, parse_host_rule
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import PRESETS, expand_paths
from cerco.core.policy.requests import parse_request_rule
from cerco.core.policy.settings import Source

_LARGEST_TEXT = 1 << 20


def possible_credentials(source: Source, beside: Sequence[Source] = ()) -> list[Credential]:
    """The most that this source's presets could bring, whatever is set or saved.

    A preset is left out if one of the sources `beside` it gives the agent a key of its own.
    """
    found = []
    for name in _without_own_key(_named([source]), beside):
        agent = AGENTS[name]
        found += [
            _credential(key, name) for key in (*agent.keys, *agent.subscription, *agent.saved_keys)
        ]
    return found


def _chosen_credentials(
    sources: Sequence[Source], host: Host, perimeter: Perimeter
) -> list[Credential]:
    """A policy that gives an agent a key of its own gets neither the preset's nor its host."""
    environ = {**host.environ, **{k: v for s in sources for k, v in s.settings.env_set.items()}}
    taken = _taken_variables(sources)
    chosen: dict[tuple[str, str], Credential] = {}
    for name in _without_own_key(_named(s for s in sources if not s.has_its_keys), sources):
        found = [pair for pair in _keys_of(name, host, perimeter) if pair[0].env not in taken]
        for key, file in found:
            credential = _credential(key, name)._replace(
                login_file=file, problem=_redirected(key, name, environ)
            )
            _add(credential, chosen)
        if not found:
            _add(_credential(AGENTS[name].keys[0], name)._replace(problem=_missing(name)), chosen)
    # Where one agent has no key, its placeholder must not outweigh another's log-in.
    logged_in = {each.host.written for each in chosen.values() if each.login and not each.problem}
    return [c for c in chosen.values() if not (c.problem and c.host.written in logged_in)]


def with_agents(
    perimeter: Perimeter, sources: Sequence[Source], host: Host, disk: Disk
) -> Perimeter:
    credentials = _chosen_credentials(sources, host, perimeter)
    if credentials or any(source.settings.opens_network for source in sources):
        perimeter = with_network(perimeter, sources, host, disk, credentials)
    names = _named(sources)
    variables = {variable for name in names for variable in AGENTS[name].variables}
    if network := perimeter.network:
        steady = tuple(
            each._replace(placeholder=placeholder_of(each.env))
            if each.env in variables or each.login
            else each
            for each in network.credentials
        )
        perimeter = perimeter._replace(network=network._replace(credentials=steady))
    # A wildcard under `pass` must not bring in the keys that were not chosen.
    written = {name for source in sources for name in source.settings.env_set}
    env = {name: text for name, text in perimeter.env.items() if name not in variables - written}
    for credential in (each for each in credentials if each.login):
        saved = read_login(credential.login_file)
        env = {**LOGINS[credential.login].variables(saved), **env}
    return perimeter._replace(
        env=env,
        agents={name: _place(AGENTS[name].folders, host) for name in names},
        warnings=(*perimeter.warnings, *_keys_in_dotenv(perimeter, variables, disk)),
    )


def _named(sources: Iterable[Source]) -> list[str]:
    named = {name for source in sources for name in source.settings.extends}
    return [name for name in PRESETS if name in named and name in AGENTS]


def _taken_variables(sources: Sequence[Source]) -> set[str]:
    settings = [source.settings for source in sources]
    by_hand = (name for each in settings for name in each.env_set)
    return {*by_hand, *(entry["env"] for each in settings for entry in each.credentials)}


def _without_own_key(names: Iterable[str], sources: Sequence[Source]) -> list[str]:
    taken = _taken_variables(sources)
    return [name for name in names if taken.isdisjoint(AGENTS[name].variables)]


def _keys_of(name: str, host: Host, perimeter: Perimeter) -> list[tuple[ApiKey, str]]:
    """The agent's keys that the person has, each with its file if it is a saved one."""
    agent = AGENTS[name]
    by_host: dict[str, tuple[ApiKey, str]] = {}
    own = _place(agent.folders, host)

    def saved(keys: Iterable[ApiKey]) -> list[tuple[ApiKey, str]]:
        pairs = ((key, _login_file(key, own, host, perimeter)) for key in keys)
        return [(key, file) for key, file in pairs if file]

    for key in agent.keys:
        if host.environ.get(key.env, "").strip():
            by_host.setdefault(key.host, (key, ""))
    if not by_host and (subscription := saved(agent.subscription)):
        return subscription
    for key, file in saved(agent.saved_keys):
        by_host.setdefault(key.host, (key, file))
    return list(by_host.values())


def _login_file(key: ApiKey, own: str, host: Host, perimeter: Perimeter) -> str:
    """Empty if the person has no such log-in, or if it is not to be used."""
    login = LOGINS[key.login]
    file = _place(login.file, host, own)
    if not may_take(perimeter, file) or not login.access_token(read_login(file)):
        return ""
    for name in login.settings.split():
        try:
            text = read_small(_place(name, host, own), _LARGEST_TEXT).replace(b"\0", b"")
        except OSError:
            continue
        if re.search(rb"""(?im)^[^#/\n]*base_?url["']?\s*[=:]""", text):
            return ""  # the key may be that server's
    return file


def _place(templates: str, host: Host, own: str = "") -> str:
    """The first path that the templates give. `$own` stands for the agent's folder."""
    return expand_paths(templates, host.folders, {**host.environ, "own": own})[0]


def _credential(key: ApiKey, preset: str) -> Credential:
    host = parse_host_rule(key.host, "credentials", f"the {preset} preset")
    requests = tuple(map(parse_request_rule, key.requests))
    return Credential(
        key.env, host, requests, key.header, username=None, preset=preset, login=key.login
    )


def _add(credential: Credential, chosen: dict[tuple[str, str], Credential]) -> None:
    """Two agents may use one variable. Its placeholder can stand for only one secret."""
    place = (credential.env, credential.host.written)
    earlier = chosen.get(place)
    if earlier is None or (earlier.problem and not credential.problem and credential.login):
        chosen[place] = credential
    else:
        requests = (*(earlier.requests or ()), *(credential.requests or ()))
        chosen[place] = earlier._replace(requests=tuple(dict.fromkeys(requests)))


def _missing(preset: str) -> str:
    agent = AGENTS[preset]
    *others, last = (key.env for key in agent.keys)
    which = f"{', '.join(others)} or {last}" if others else last
    if not agent.login_command:
        return (
            f"the {preset} preset needs a key in {which}, and there is none. Export it on the "
            "host, where it stays."
        )
    return (
        f"the {preset} preset needs a key in {which}, or a log-in, and found neither. Outside the "
        f"sandbox, export the key or run `{agent.login_command}`. A log-in that is kept in a "
        "keychain cannot be used; see docs/agents.md."
    )


def _redirected(key: ApiKey, preset: str, environ: Mapping[str, str]) -> str:
    vendor = key.host.removesuffix(":443")
    for name in key.redirects:
        url = environ.get(name, "").strip()
        if url and not re.fullmatch(rf"https://{re.escape(vendor)}(:443)?(/.*)?", url, re.I):
            return (
                f"{name} names another server than {vendor}, where the {preset} preset would send "
                f"{'your log-in' if key.login else key.env}. Unset it, or add a [[credentials]] "
                f"entry for {key.env} and that server; see docs/agents.md."
            )
    return ""


def _keys_in_dotenv(perimeter: Perimeter, variables: set[str], disk: Disk) -> list[str]:
    """Agents' own manuals tell people to keep the key there, where the sandbox can read it."""
    path = disk.resolve(f"{perimeter.workspace}/.env").path
    try:
        is_shown = perimeter.rules.governing(path).is_readable
        text = decoded(read_small(path, _LARGEST_TEXT), "replace") if is_shown else ""
    except OSError:
        return []
    found = re.findall(r"""(?m)^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*["']?[^\s"'#]""", text)
    return [
        f'.env holds {name}, which the agent can read. Take it out, or add ".env" to files.deny.'
        for name in sorted(variables.intersection(found))
    ]
