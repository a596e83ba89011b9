"""Answers to requests, which replace a file that the asker keeps reading."""

import threading

from cerco.core.host.files import open_regular
from cerco.requests import wire
from cerco.requests.replies import Replies


def test_an_answer_arrives_though_the_asker_is_reading_the_receipt(profile):
    replies, token = Replies(profile.ws.as_posix), "0" * 32
    file, answer = profile.ws / wire.reply_name(token), wire.Reply("yes", "approved")
    replies.send(token, wire.Reply("waiting", "it waits"))
    sender = threading.Thread(target=replies.send, args=(token, answer))
    with open_regular(file.as_posix()):
        sender.start()
        sender.join(0.2)
    sender.join()
    assert wire.decode_reply(file.read_bytes()) == answer
