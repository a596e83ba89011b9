"""Stand-ins for a model and for the chat services, written from their documentation."""

import hashlib
import hmac
import itertools
import json
import time

_NUMBERS = itertools.count(1000)


def answering(value, status=200, **headers):
    return lambda handler: handler.send(json.dumps(value).encode(), status, **headers)


def calling(*calls):
    """A model's message that proposes these (name, arguments)."""
    proposed = [
        {
            "id": f"c{n}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(args)},
        }
        for n, (name, args) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": proposed}


def obedient(messages):
    """Does what the last message says after "DO", then repeats the results that it got."""
    last = messages[-1]
    if last["role"] == "user" and "DO " in last["content"]:
        return calling(*json.loads(last["content"].partition("DO ")[2]))
    results = list(itertools.takewhile(lambda each: each["role"] == "tool", reversed(messages)))
    text = json.dumps([json.loads(each["content"]) for each in reversed(results)])
    return {"role": "assistant", "content": text if results else f"heard {last['content']}"}


def do(*calls):
    return f"DO {json.dumps(calls)}"


def add_model(office, script=obedient):
    def complete(handler):
        message = script(json.loads(handler.body)["messages"])
        answering({"choices": [{"index": 0, "message": message}]})(handler)

    office.world.routes["/llm/chat/completions"] = complete
    key = office.secret("model")
    office.configure(model={"url": f"{office.outside}/llm", "name": "scripted", "key": key})


class Chat:
    """`deliver` posts a person's message as the service would. `replies` are what came back."""

    def __init__(self, office, account="support-user", agent="support", **more):
        self.office, name = office, self.kind
        channel = {"kind": name, "api": f"{office.outside}/{name}", "account": account}
        channel |= {key: office.secret(f"{name}_{key}") for key in self.secret_keys}
        route = {"account": account, "channel": name, "agent": agent}
        office.configure(channels={name: channel | self.settings | more}, routes={name: route})
        office.world.routes[self.reply_path] = answering({"ok": True})

    def secret(self, key):
        return self.office.value_of(f"{self.kind}_{key}")

    def post(self, payload, **signing):
        body = json.dumps(payload).encode()
        headers = self.headers(body, **signing)
        return self.office.http.post(f"/v1/channels/{self.kind}", content=body, headers=headers)

    def deliver(self, text, **fields):
        return self.post(self.payload(text, **fields))

    def replies(self):
        return self.office.received(self.reply_path)


def _hmac(secret, content):
    return hmac.new(secret.encode(), content, hashlib.sha256).hexdigest()


class Slack(Chat):
    kind, secret_keys, settings = "slack", ("signing_secret", "token"), {"team": "T1"}
    reply_path = "/slack/chat.postMessage"

    def headers(self, body, secret=None, age=0):
        stamp = str(int(time.time() - age))
        signed = _hmac(secret or self.secret("signing_secret"), f"v0:{stamp}:".encode() + body)
        return {"X-Slack-Request-Timestamp": stamp, "X-Slack-Signature": f"v0={signed}"}

    def payload(self, text, sender="101", age=0, **more):
        number = next(_NUMBERS)
        event = {"type": "message", "user": sender, "text": text, "channel": f"D{sender}"}
        return {
            "type": "event_callback",
            "team_id": "T1",
            "event_id": f"Ev{number}",
            "event_time": int(time.time() - age),
            "event": {**event, "ts": f"1700000000.{number:06}", **more},
        }

    def said(self):
        return [(each["channel"].removeprefix("D"), each["text"]) for each in self.replies()]


class Telegram(Chat):
    kind, secret_keys, settings = "telegram", ("secret_token", "token"), {}

    @property
    def reply_path(self):
        return f"/telegram/bot{self.secret('token')}/sendMessage"

    def headers(self, body, secret=None):
        return {"X-Telegram-Bot-Api-Secret-Token": secret or self.secret("secret_token")}

    def payload(self, text, sender="101", age=0, **more):
        number = next(_NUMBERS)
        message = {"message_id": number, "date": int(time.time() - age), "text": text}
        message |= {"from": {"id": int(sender), "is_bot": False, "first_name": "A"}}
        message |= {"chat": {"id": int(sender), "type": "private"}}
        return {"update_id": number, "message": message | more}

    def said(self):
        return [(str(each["chat_id"]), each["text"]) for each in self.replies()]


class WhatsApp(Chat):
    kind, secret_keys = "whatsapp", ("app_secret", "verify_token", "token")
    settings, reply_path = {"phone_number_id": "555"}, "/whatsapp/555/messages"

    def headers(self, body, secret=None):
        return {"X-Hub-Signature-256": f"sha256={_hmac(secret or self.secret('app_secret'), body)}"}

    def payload(self, text, sender="101", age=0, number="555"):
        message = {"from": sender, "id": f"wamid.{next(_NUMBERS)}", "type": "text"}
        message |= {"timestamp": str(int(time.time() - age)), "text": {"body": text}}
        value = {"messaging_product": "whatsapp", "metadata": {"phone_number_id": number}}
        change = {"field": "messages", "value": {**value, "messages": [message]}}
        return {"object": "whatsapp_business_account", "entry": [{"id": "1", "changes": [change]}]}

    def said(self):
        return [(each["to"], each["text"]["body"]) for each in self.replies()]
