"""Stand-ins for a model and for the chat services, written from their documentation."""

import hashlib
import hmac
import itertools
import json
import time
from urllib.parse import urlencode

from desk import wait_until

PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010802000000907753de"
    "0000000c49444154789c63f8cfc0000003010100c9fe92ef0000000049454e44ae426082"
)
_NUMBERS = itertools.count(2000)  # after those in the released folder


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


def completion(message, finish_reason="stop"):
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    return answering(
        {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
    )


def streaming(events):
    """Server-sent events, each written as soon as `events` yields it."""

    def answer(handler):
        handler.send_response(200)
        handler.send_header("Content-Type", "text/event-stream")
        handler.send_header("Connection", "close")
        handler.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            handler.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        handler.close_connection = True

    return answer


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def add_model(office, script=obedient):
    def complete(handler):
        message = script(json.loads(handler.body)["messages"])
        if callable(message):
            message(handler)
        else:
            completion(message)(handler)

    office.world.routes["/llm/chat/completions"] = complete
    key = office.secret("model")
    office.configure(model={"url": f"{office.outside}/llm", "name": "scripted", "key": key})


def events_of(user, text, released=None):
    """Says something while following the session. Gives the drafts, and the finished turn."""
    headers, drafts = {"Authorization": f"Bearer {user.token}"}, []
    with user.office.http.stream(
        "GET", f"/v1/sessions/{user.session}/events", headers=headers
    ) as reply:
        number = None
        for line in reply.iter_lines():
            data = json.loads(line[6:]) if line.startswith("data: ") else None
            if data == {}:
                number = user.say(text, wait=False).json()["id"]
            elif data and data["id"] == number and "state" not in data:
                drafts.append(data["text"])
                if released:
                    released.set()
            elif data and data["id"] == number and data["answered"]:
                return drafts, data
    raise AssertionError("the stream ended")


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
        body = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        headers = self.headers(body, **signing)
        return self.office.http.post(f"/v1/channels/{self.kind}", content=body, headers=headers)

    def deliver(self, text, /, **fields):
        return self.post(self.payload(text, **fields))

    def replies(self):
        return self.office.received(self.reply_path)

    def heard(self, person, words):
        """Waits for a post to this person that holds these words."""
        assert wait_until(lambda: self.posts(person, words)), self.said()
        return self.posts(person, words)[-1]

    def posts(self, person, words=""):
        return [text for to, text in self.said() if to == person and words in text]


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
            "authorizations": [{"user_id": "UBOT", "is_bot": True}],
        }

    def press(self, sender, value, team="T1"):
        action = {"value": value, "action_ts": str(next(_NUMBERS))}
        payload = {"type": "block_actions", "user": {"id": sender, "team_id": team}}
        payload |= {"team": {"id": "T1"}, "channel": {"id": f"D{sender}"}, "actions": [action]}
        return self.post(urlencode({"payload": json.dumps(payload)}).encode())

    def buttons(self):
        asked = [each["blocks"][1]["elements"] for each in self.replies() if "blocks" in each]
        return [[button["value"] for button in row] for row in asked]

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

    def press(self, sender, value):
        message = self.payload("", sender)["message"]
        query = {"id": str(next(_NUMBERS)), "from": message["from"], "message": message}
        return self.post({"update_id": 1, "callback_query": query | {"data": value}})

    def buttons(self):
        asked = [
            x["reply_markup"]["inline_keyboard"] for x in self.replies() if "reply_markup" in x
        ]
        return [[button["callback_data"] for button in rows[0]] for rows in asked]

    def said(self):
        return [(str(each["chat_id"]), each["text"]) for each in self.replies()]


class WhatsApp(Chat):
    kind, secret_keys = "whatsapp", ("app_secret", "verify_token", "token")
    settings, reply_path = {"phone_number_id": "555"}, "/whatsapp/555/messages"

    def headers(self, body, secret=None):
        return {"X-Hub-Signature-256": f"sha256={_hmac(secret or self.secret('app_secret'), body)}"}

    def payload(self, words, sender="101", age=0, number="555", **more):
        message = {"from": sender, "id": f"wamid.{next(_NUMBERS)}", "type": "text"}
        message |= {"timestamp": str(int(time.time() - age)), "text": {"body": words}}
        message = {key: value for key, value in (message | more).items() if value is not None}
        return self.notification(number, messages=[message])

    def notification(self, number="555", **value):
        value |= {"messaging_product": "whatsapp", "metadata": {"phone_number_id": number}}
        change = {"field": "messages", "value": value}
        return {"object": "whatsapp_business_account", "entry": [{"id": "1", "changes": [change]}]}

    def press(self, sender, value):
        reply = {"type": "button_reply", "button_reply": {"id": value, "title": "x"}}
        return self.post(self.payload("", sender, type="interactive", text=None, interactive=reply))

    def buttons(self):
        asked = [
            x["interactive"]["action"]["buttons"] for x in self.replies() if "interactive" in x
        ]
        return [[button["reply"]["id"] for button in row] for row in asked]

    def said(self):
        def text(post):
            form = post.get("interactive")
            return form["body"]["text"] if form else post.get("text", {}).get("body", "")

        return [(each.get("to") or each["recipient"], text(each)) for each in self.replies()]
