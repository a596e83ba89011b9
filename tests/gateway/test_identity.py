"""Bearer tokens, OIDC and routes."""

import base64
import contextlib
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from jwt.algorithms import ECAlgorithm, RSAAlgorithm

from cerco.gateway.database import Database
from cerco.gateway.identity import oidc
from cerco.gateway.identity.tokens import TokenStore
from gateway.office import Visitor, denial, sign_in
from gateway.standins import answering

ISSUER = "https://login.example.com/acme/v2.0"
KEY = rsa.generate_private_key(65537, 2048)
NEXT_KEY = ec.generate_private_key(ec.SECP256R1())


def test_a_token_is_stored_hashed_and_can_expire_or_be_revoked(office):
    user = office.start().visitor("support-user")
    assert user.post("/v1/sessions").status_code == 200
    stored = b"".join(path.read_bytes() for path in office.folder.glob("state/gateway.*"))
    assert b"support-user" in stored and user.token[-64:].encode() not in stored

    late = Visitor(office, office.token("support-user", 1e-9))
    assert denial(late.post("/v1/sessions")) == (401, "route", "token_expired")
    with contextlib.closing(Database(office.folder)) as database:
        assert TokenStore(database).revoke(user.token)
    assert denial(user.post("/v1/sessions")) == (401, "route", "token_revoked")
    deep = "e30." + base64.urlsafe_b64encode(b"[" * 9000).decode() + ".AAAA"
    for wrong in ("nonsense", "a.b.c", deep, user.token[:-8] + "0" * 8):
        assert denial(Visitor(office, wrong).post("/v1/sessions")) == (
            401,
            "route",
            "token_unknown",
        )
    missing = office.http.post("/v1/sessions")
    assert denial(missing) == (401, "route", "no_credential")
    assert missing.headers["www-authenticate"] == "Bearer"


def test_identity_claimed_in_a_request_changes_nothing(office):
    user = office.start().visitor("support-user")
    claims = {"account": "billing-user", "agent": "billing", "sender": "boss", "channel": "slack"}
    headers = {f"X-{name}": value for name, value in claims.items()}
    opened = user.post("/v1/sessions", claims, headers=headers, params=claims).json()
    assert (opened["agent"], opened["account"], opened["channel"], opened["participants"]) == (
        *("support", "support-user", "api", ["support-user"]),
    )


@pytest.mark.lengthy
def test_a_changed_route_closes_the_way_to_older_sessions(office):
    user = office.start().visitor("support-user")
    assert user.sh("true")["exit_code"] == 0
    office.configure(routes={"support": {"agent": "billing"}})
    office.restart()
    assert denial(user.call("run", argv=["true"])) == (404, "session", "not_found")


def publish(office, *more):
    # As Entra publishes them: with no "alg".
    key = RSAAlgorithm.to_jwk(KEY.public_key(), as_dict=True) | {"kid": "one", "use": "sig"}
    office.world.routes["/keys"] = answering({"keys": [key, *more]})


@pytest.fixture
def company(office):
    publish(office, {"kty": "oct", "kid": "shared", "k": "cw" + "A" * 41, "alg": "HS256"})
    channel = {"kind": "oidc", "issuer": ISSUER, "audience": "gateway", "sender_claim": "oid"}
    channel |= {"jwks": f"{office.outside}/keys", "account_claim": "roles"}
    channel |= {"accounts": {"Finance": "billing-user", "Staff": "support-user"}}
    staff = {"account": "support-user", "channel": "company"}
    routes = {
        "staff": staff | {"agent": "support"},
        "controller": staff | {"agent": "billing", "senders": ["controller"]},
    }
    office.configure(channels={"company": channel}, routes=routes)
    return office.start()


def holder(office, key=KEY, algorithm="RS256", kid="one", **changes):
    claims = {"iss": ISSUER, "aud": "gateway", "exp": time.time() + 600, "oid": "u1"}
    claims = {name: x for name, x in (claims | {"roles": ["Staff"]} | changes).items() if x}
    return Visitor(office, jwt.encode(claims, key, algorithm, {"kid": kid}))


def test_a_jwt_gives_the_account_and_the_sender(company):
    assert company.world.seen == []
    opened = holder(company).post("/v1/sessions").json()
    assert (opened["agent"], opened["channel"], opened["participants"]) == (
        *("support", "company", ["u1"]),
    )
    assert holder(company, oid="controller").post("/v1/sessions").json()["agent"] == "billing"
    assert denial(holder(company, roles=["Finance"]).post("/v1/sessions"))[2] == "no_route"
    assert denial(holder(company, roles=["Guest"]).post("/v1/sessions"))[2] == "no_account"
    assert len(company.world.seen) == 1


def test_a_jwt_that_is_wrong_in_any_way_is_refused(company):
    for changes in (
        {"iss": "https://login.example.com/other/v2.0"},
        {"aud": "another-app"},
        {"exp": time.time() - 600},
        {"exp": None},
        {"nbf": time.time() + 600},
        {"oid": None},
        {"oid": ["u1"]},
        {"kid": "unpublished"},
        {"key": NEXT_KEY, "algorithm": "ES256"},
        {"key": rsa.generate_private_key(65537, 2048)},
        {"key": None, "algorithm": "none"},
        {"key": b"s" + bytes(31), "algorithm": "HS256", "kid": "shared"},
    ):
        refused = holder(company, **changes).post("/v1/sessions")
        assert denial(refused) == (401, "route", "jwt_invalid"), changes
    assert holder(company).post("/v1/sessions").status_code == 200


@pytest.mark.lengthy
def test_a_console_login_ends_with_its_jwt(company):
    company.configure(accounts={"billing-user": {"approves": ["support"]}})
    company.restart()
    for lifetime, status in ((600, 200), (-10, 303)):  # the second is within the clocks' leeway
        approver = holder(company, roles=["Finance"], exp=time.time() + lifetime)
        assert sign_in(company, approver.token).status_code == 303
        assert company.http.get("/console").status_code == status


@pytest.mark.slow
def test_a_console_login_ends_once_its_channel_no_longer_gives_that_account(company):
    company.configure(accounts={"billing-user": {"approves": ["support"]}})
    sign_in(company.restart(), holder(company, roles=["Finance"]).token)
    cookies = company.http.cookies
    assert company.http.get("/console").status_code == 200
    company.configure(channels={"company": {"accounts": {"Finance": None}}})
    company.restart().http.cookies = cookies
    assert company.http.get("/console").status_code == 303
    assert company.last_audit()["code"] == "no_account"


def test_keys_follow_an_outage_and_a_rotation(company, monkeypatch):
    monkeypatch.setattr(oidc, "FETCH_INTERVAL", 0)
    company.world.routes["/keys"] = answering(["not a key set"])
    assert denial(holder(company).post("/v1/sessions")) == (503, "route", "keys_unavailable")
    publish(company)
    assert holder(company).post("/v1/sessions").status_code == 200
    publish(company, ECAlgorithm.to_jwk(NEXT_KEY.public_key(), as_dict=True) | {"kid": "two"})
    assert holder(company, NEXT_KEY, "ES256", "two").post("/v1/sessions").status_code == 200


def test_two_senders_of_one_account_share_no_session_or_memory(company):
    first, second = holder(company), holder(company, oid="u2")
    named = [each.post("/v1/sessions", {"conversation": "x"}).json() for each in (first, second)]
    assert named[0]["id"] != named[1]["id"]
    assert denial(second.get(f"/v1/sessions/{named[0]['id']}/messages"))[1] == "session"
    first.call("write_memory", key="k", text="mine")
    assert second.call("read_memory").json() == {"notes": {}}
    assert holder(company).call("read_memory").json() == {"notes": {"k": "mine"}}


@pytest.mark.lengthy
def test_entras_key_address_and_groups_overage(company):
    here, routes = company.outside, company.world.routes
    channel = {"issuer": here, "jwks": f"{here}/keys?appid=1", "account_claim": "groups"}
    company.configure(channels={"company": channel | {"account": "billing-user"}})
    person = holder(company.restart(), iss=here, _claim_names={"groups": "src1"})
    assert denial(person.post("/v1/sessions"))[2] == "groups_overage"
    assert company.world.seen[0][1] == "/keys?appid=1"

    application = {"client_id": "gateway", "client_secret": company.secret("client")}
    company.configure(channels={"company": application | {"graph": f"{here}/v1.0"}})
    described = {"issuer": here, "token_endpoint": f"{here}/token"}
    routes["/.well-known/openid-configuration"] = answering(described)
    routes["/token"] = answering({"access_token": "for-graph"})
    company.restart()
    assert denial(person.post("/v1/sessions"))[2] == "groups_unavailable"
    routes[groups := "/v1.0/directoryObjects/u1/checkMemberGroups"] = answering(
        {"value": ["Staff"]}
    )
    assert person.post("/v1/sessions").json()["account"] == "support-user"
    assert company.received(groups)[-1] == {"groupIds": ["Finance", "Staff"]}
