"""Bad configuration stops start-up, and the error names the file and the key."""

import pytest

from cerco import CercoError
from cerco.gateway.config import wording
from cerco.gateway.config.folder import load_config
from cerco.gateway.config.reading import ConfigError
from cerco.gateway.config.secrets import Secrets
from gateway.office import denial
from gateway.standins import add_model

CONNECTION = {"url": "https://shop.test", "scopes": ["a"], "agents": ["billing"]}
ROUTE = {"account": "support-user", "channel": "api", "agent": "billing"}
MODEL = {"url": "https://llm.test", "name": "m"}
OIDC = {"kind": "oidc", "issuer": "i", "audience": "a", "jwks": "https://login.test/keys"}
CHAT = {"api": "https://chat.test", "token": "env:A", "account": "support-user"}
SLACK = CHAT | {"kind": "slack", "team": "T1", "app_token": "env:A"}
TELEGRAM = CHAT | {"kind": "telegram", "polling": True}
WHATSAPP = CHAT | {"kind": "whatsapp", "phone_number_id": "1"}
WHATSAPP |= {"app_secret": "env:A", "verify_token": "env:A"}
SETTINGS = [
    *(
        ({"channels": {"x": channel | {"accounts": {name: "approver"}}}}, "can never match")
        for channel, name in ((SLACK, "ana"), (TELEGRAM, "@ana"), (WHATSAPP, "+34 600 123 456"))
    ),
    *(
        ({"channels": {"x": SLACK}, "routes": {"x": ROUTE | {"channel": "x", key: [name]}}}, key)
        for key, name in (("chats", "#finance"), ("senders", "U024BE7LH "))
    ),
    ({"version": 2}, '"version" is newer than this Cerco understands'),
    ({"version": None}, '"version" must be 1'),
    ({"tenant": None}, 'needs the key "tenant"'),
    ({"tenant": "a b"}, '"tenant" is not valid'),
    ({"limit": {}}, '"limit" is not a key. Did you mean "limits"?'),
    ({"limits": {"steps": "8"}}, '"limits.steps" is not valid'),
    ({"limits": {"steps": True}}, '"limits.steps" is not valid'),
    ({"limits": {"body": "lots"}}, '"limits.body" is not valid'),
    ({"limits": {"sandbox_idle": "soon"}}, '"limits.sandbox_idle" is not valid'),
    *(({"limits": {"retention": x}}, "days") for x in ("1M", "6m", "3 months", 90, "90")),
    ({"limits": {"approval_expiry": "1M"}}, "could mean either"),
    ({"language": "xx"}, "[phrases.xx]"),
    ({"phrases": {"it": {"done": "Fatto: {action}"}}}, "lacks declined"),
    ({"phrases": {"en": {"done": "Done."}}}, "must be text with {action}"),
    ({"budgets": {"b": {"per": "day"}}}, 'needs "tokens", "cost" or both'),
    ({"model": MODEL, "budgets": {"b": {"per": "day", "cost": 1}}}, 'has a "price"'),
    ({"model": MODEL | {"parameters": {"stream": True}}}, 'sets "stream" itself'),
    ({"model": MODEL | {"api": "hunter2"}}, "Choose from: chat"),
    ({"proxy": {"url": "http://u:hunter2@proxy.test"}}, "no login"),
    ({"routes": {"support": {"chats": ["C1"]}}}, "only for Slack"),
    ({"accounts": {"approver": {"approves": "billing"}}}, 'approves" must be a list'),
    ({"accounts": {"approver": {"approves": ["biling"]}}}, 'Did you mean "billing"?'),
    ({"routes": {"support": {"agent": "sales"}}}, '"routes.support.agent" names "sales"'),
    ({"routes": {"support": {"channel": "irc"}}}, "which is not a channel"),
    ({"routes": {"support": {"senders": []}}}, '"routes.support.senders" is empty'),
    ({"routes": {"again": ROUTE}}, 'matches the same callers as "support"'),
    ({"channels": {"x": {"kind": "Slack"}}}, 'Did you mean "slack"?'),
    ({"channels": {"x": OIDC}}, 'needs "account" or "accounts"'),
    ({"channels": {"x": OIDC | {"audience": ""}}}, '"channels.x.audience" is empty'),
    ({"channels": {"api": OIDC}}, "is the channel of bearer tokens"),
    ({"connections": {"x": CONNECTION | {"url": "http://shop.test"}}}, "use https"),
    ({"connections": {"x": CONNECTION | {"url": "https://u:hunter2@shop.test"}}}, "no login"),
    ({"connections": {"x": CONNECTION | {"token": "hunter2"}}}, "holds no secrets"),
    ({"connections": {"x": CONNECTION | {"token": "file:../x"}}}, "holds no secrets"),
    (
        {"connections": {"x": CONNECTION | {"token": "env:hunter2"}}},
        'x.token": its variable is not',
    ),
    (
        {"connections": {"x": CONNECTION | {"token": "file:hunter2"}}},
        "its file is not in the folder secrets",
    ),
]
AS_HTTP = {"kind": "http", "argv": None, "connection": "shop", "method": "POST", "scopes": ["a"]}
REFUND = [
    ({"kind": "shell"}, '"tools.refund.kind" has an unknown value'),
    ({"effect": None}, '"tools.refund" needs the key "effect"'),
    ({"aproval": "always"}, 'Did you mean "approval"?'),
    ({"approval": True}, 'write "always", "never"'),
    ({"approval": {"when": {"required": ["amout"]}}}, 'Did you mean "amount"?'),
    ({"approval": {"when": {"anyOf": [{"required": ["amout"]}]}}}, 'Did you mean "amount"?'),
    ({"schema": {"properties": {"amount": {"maximun": 5}}}}, 'Did you mean "maximum"?'),
    ({"schema": {"properties": {"amount": {"type": "float"}}}}, "at $.properties.amount.type"),
    ({"schema": {"properties": {"order": {"pattern": "("}}}}, "at $.properties.order.pattern"),
    ({"schema": {"properties": {"order": {"format": "iban"}}}}, "is not checked"),
    ({"schema": {"$ref": "https://schemas.test/x"}}, "is not defined in this schema"),
    ({"schema": {"$ref": "#"}}, "leads back to itself"),
    ({"receipt": "{ordr}"}, 'Did you mean "order"?'),
    ({"policy": "../support/policy.toml"}, "not a file beside agent.toml"),
    ({"secrets": {"A": "file:hunter2"}}, "its file is not in the folder secrets"),
    ({"argv": "printf x"}, "must be a list"),
    ({"argv": ["{order}"]}, "must start with a fixed program"),
    ({"argv": ["env", "/bin/sh", "-c", "echo {order}"]}, "runs a shell"),
    ({"argv": ["ls", "-{order}"]}, "name an option"),
    ({"argv": ["ls", "{ordr}"]}, 'Did you mean "order"?'),
    ({"argv": ["python3", "files/x.py"]}, "the agent could replace"),
    ({"argv": ["env", "python3.11", "-u", "-X", "utf8", "-Bc", "import json"]}, "Put -I before"),
    ({"receipt": None, "schema": {"required": ["order"]}}, '{amount} to be "required"'),
    (AS_HTTP | {"path": "@other.test/{order}"}, '"tools.refund.path" must be a path'),
    (AS_HTTP | {"path": "/a/../b"}, '"tools.refund.path" must be a path'),
    (AS_HTTP | {"path": "/a", "method": "DELETE", "effect": "read"}, 'must be "write"'),
    (AS_HTTP | {"path": "/a", "connection": "bank"}, "which is not a connection"),
]
AGENT = [
    *(({"tools": {"refund": change}}, complaint) for change, complaint in REFUND),
    ({"servers": {"s": {"argv": ["/usr/bin/python3", "-m", "server", "-I"]}}}, "Put -I before"),
    ({"fallback": "spare"}, "not under [models]"),
    ({"servers": {"s": {}}}, 'needs either "argv"'),
    ({"tools": {"shell": {"kind": "builtin"}}}, "which is not a built-in tool"),
    ({"tools": {"run": {"approval": {"when": {"required": ["arg"]}}}}}, 'Did you mean "argv"?'),
    ({"resources": ["../../support/files/faq.md"]}, "not a file in the agent's folder"),
]


def complaint_about(office):
    with pytest.raises(ConfigError) as caught:
        Secrets(load_config(office.folder))
    return str(caught.value)


@pytest.mark.parametrize(
    ("file", "cases"), [("gateway.toml", SETTINGS), ("agents/billing/agent.toml", AGENT)]
)
def test_each_mistake_is_named(office, file, cases):
    office.configure(connections={"shop": CONNECTION})
    good = (office.folder / file).read_text()
    for changes, complaint in cases:
        office.edit(file, **changes)
        said = complaint_about(office)
        assert said.startswith(str(office.folder / file)) and complaint in said, said
        assert "hunter2" not in said
        (office.folder / file).write_text(good)
    assert list(load_config(office.folder).agents) == ["billing", "support"]


def test_records_can_be_kept_for_years(office):
    office.configure(limits={"retention": "7y"})
    assert load_config(office.folder).settings.limits.retention == 7 * 365 * 24 * 3600


def test_every_built_in_language_has_every_phrase_with_its_blanks():
    wording.check_phrases(wording._built_in())
    assert len({tuple(phrases) for phrases in wording._built_in().values()}) == 1


def test_an_error_gives_its_line_and_never_a_pasted_secret(office):
    file = office.folder / "gateway.toml"
    file.write_text('version = 1\ntenant = "acme"\n\n[accounts.a]\n\n[accounts.b]\naproves = []\n')
    assert 'line 7: "accounts.b.aproves"' in complaint_about(office)
    file.write_text('version = 1\n[model]\nkey = "hunter2\n')
    assert "line 3" in complaint_about(office) and "hunter2" not in complaint_about(office)
    file.write_text("")
    assert "gateway init" in complaint_about(office)


def test_files_saved_on_windows_mean_the_same(office):
    before = load_config(office.folder)
    for name, encoding in (
        ("gateway.toml", "utf-16"),
        ("agents/support/instructions.md", "utf-8-sig"),
    ):
        text = (office.folder / name).read_text()
        (office.folder / name).write_text(text, encoding, newline="\r\n")
    after = load_config(office.folder)
    assert after.settings == before.settings
    assert after.agents["support"].instructions == before.agents["support"].instructions


def test_a_part_that_links_out_of_the_data_folder_is_refused(office):
    files = office.folder / "agents/billing/files"
    files.symlink_to(files.rename(office.desk.root / "elsewhere"))
    assert "files is a link" in complaint_about(office)


@pytest.mark.parametrize(
    "name", ["gateway.toml", "agents/billing/agent.toml", "agents/billing/policy.toml"]
)
def test_a_syntax_error_never_quotes_its_line(office, name):
    for line in (
        "login = bob:hunter2",
        "login = \u201cbob:hunter2\u201d",
        "bob:hunter2",
        'password: "hunter2". hunter2',
        'hunter2 key = "a) in ". hunter2',
        f"x = {'hunter2' * 100}",
    ):
        (office.folder / name).write_text(f"version = 1\n[proxy]\n{line}\n")
        with pytest.raises(CercoError, match="line 3: not valid TOML") as caught:
            load_config(office.folder)
        assert "hunter2" not in str(caught.value)


UNUSABLE = [
    (b"x" * 300_000, "over 256 KiB"),
    ("caf\u00e9".encode("cp1252"), "Save it as UTF-8"),
    ("caf\u00e9".encode("utf-16"), "Save it as UTF-8"),
]


@pytest.mark.parametrize(("content", "cause"), UNUSABLE, ids=["large", "cp1252", "utf-16"])
def test_check_names_a_resource_that_a_model_cannot_get_whole(gateway, office, content, cause):
    (office.folder / "agents/support/files/faq.md").write_bytes(content)
    add_model(office)
    status, said = gateway("check", office.folder)
    assert status == 0 and "faq.md" in said and cause in said


def test_only_a_resource_that_is_too_large_stops_a_turn(office, caplog):
    add_model(office)
    faq = office.folder / "agents/support/files/faq.md"
    faq.write_text("caf\u00e9", "utf-8-sig")
    user = office.start().visitor("support-user")
    user.say("hello")
    assert "\n\ncaf\u00e9" in office.received("/llm/chat/completions")[0]["messages"][0]["content"]
    faq.write_text("caf\u00e9 menu", "cp1252")
    user.say("hello")
    assert "caf\ufffd menu" in office.received("/llm/chat/completions")[1]["messages"][0]["content"]
    faq.write_bytes(b"x" * 300_000)
    answer = user.say("hello")
    assert denial(answer)[2] == "no_such_resource"
    assert "over 256 KiB" in answer.text and "over 256 KiB" in caplog.text
