"""What a chat client posts, and how its message ids map to turn ids."""

import base64
import binascii
import re
from typing import Literal

import msgspec

from harness_replay.events.messages import Block, MediaBlock, Message, TextBlock
from harness_replay.events.types import FREE_ANSWER, Gate
from harness_replay.limits import MAX_ID_CHARS
from harness_replay.web import inputs
from harness_replay.web.problems import bad_request

# A user's message id is its turn's id. Editing or regenerating makes a further version.
_VERSION = re.compile(r"#v[0-9]+$")
_REPLY = ":reply"
_MAX_MESSAGE_ID_CHARS = MAX_ID_CHARS - 16
_DATA_URL = re.compile(r"data:[^,]*;base64,")


class Approval(msgspec.Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class Part(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    media_type: str = "application/octet-stream"
    filename: str | None = None
    tool_call_id: str | None = None
    state: str | None = None
    approval: Approval | None = None


class UIMessage(msgspec.Struct):
    id: str
    role: str
    parts: list[Part] = []


class Post(msgspec.Struct, rename="camel"):
    id: str
    messages: list[UIMessage] = []
    # What the SDK's guide to persistence has a client send in place of its whole history.
    message: UIMessage | None = None
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None

    def subject(self) -> UIMessage:
        """The one message that counts. The journal has the rest, and is not overruled."""
        messages = self.messages if self.message is None else [self.message]
        if not messages:
            raise bad_request("messages is empty; send the user's message")
        named = self.message_id if self.trigger == "submit-message" else None
        return next((message for message in messages if message.id == named), messages[-1])


def version_id(message_id: str, version: int) -> str:
    inputs.valid_id(message_id, "a message id")
    if len(message_id) > _MAX_MESSAGE_ID_CHARS or _VERSION.search(message_id):
        raise bad_request(
            f"a message id has {_MAX_MESSAGE_ID_CHARS} characters at most, "
            "and does not end in '#v' and a number"
        )
    return message_id if version == 1 else f"{message_id}#v{version}"


def prompt_id(turn_id: str) -> str:
    return _VERSION.sub("", turn_id)


def reply_id(turn_id: str) -> str:
    return turn_id + _REPLY


def turn_of_reply(message_id: str) -> str:
    return message_id.removesuffix(_REPLY)


def prompt_of(message: UIMessage) -> Message:
    blocks: list[Block] = [
        TextBlock(part.text) if part.type == "text" else _media(part)
        for part in message.parts
        if part.type in ("text", "file")
    ]
    if message.role != "user" or not blocks:
        raise bad_request("the last message must be a user's, with text or a file")
    return Message("user", blocks)


def _media(part: Part) -> MediaBlock:
    if not (prefix := _DATA_URL.match(part.url)):
        return MediaBlock(part.media_type, url=part.url, name=part.filename)
    try:
        data = base64.b64decode(part.url[prefix.end() :], validate=True)
    except (binascii.Error, ValueError):
        raise bad_request("a file's data URL is not valid base64") from None
    return MediaBlock(part.media_type, data=data, name=part.filename)


def decisions(message: UIMessage) -> list[Approval]:
    return [
        part.approval
        for part in message.parts
        if part.state == "approval-responded" and part.approval
        if part.approval.approved is not None
    ]


def action_for(decision: Approval, gate: Gate | None) -> str:
    """An action that the gate does not offer is refused later; none is guessed."""
    offered = gate.actions if gate else ()
    if not decision.approved:
        return "deny"
    if "approve" not in offered and decision.reason in offered:
        return str(decision.reason)
    return FREE_ANSWER if "approve" not in offered and FREE_ANSWER in offered else "approve"
