"""What a chat client posts. No I/O."""

from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Raw

from harness_replay.events.messages import Block, DataPart, Message, TextBlock
from harness_replay.web import inputs
from harness_replay.web.conversation.answering import Decision, action_for, tool_outcome
from harness_replay.web.conversation.media import posted_media
from harness_replay.web.conversation.reply import Reply
from harness_replay.web.conversation.values import Json, present
from harness_replay.web.problems import bad_request


class Address(msgspec.Struct):
    """All that is read of a post until its sender is known to be allowed."""

    id: str


class Approval(msgspec.Struct, gc=False):
    id: str
    approved: bool | None = None
    reason: str | None = None


class Part(msgspec.Struct, rename="camel", gc=False):
    type: str
    id: str | None = None
    text: str | None = None
    url: str | None = None
    media_type: str = "application/octet-stream"
    filename: str | None = None
    data: Raw = Raw()
    tool_call_id: str | None = None
    state: str | None = None
    title: str | None = None
    input: Raw = Raw()
    output: Raw = Raw()
    error_text: str | None = None
    provider_executed: bool | None = None
    approval: Approval | None = None

    def as_held(self) -> Json:
        fields = zip(self.__struct_encode_fields__, msgspec.structs.astuple(self), strict=True)
        held = present(**{name: value for name, value in fields if value != Raw()})
        if self.approval is not None:
            held["approval"] = present(**msgspec.structs.asdict(self.approval))
        return held


class UIMessage(msgspec.Struct):
    id: str
    role: str
    parts: list[Part] = []
    metadata: Raw = Raw()


class Extras(msgspec.Struct):
    """What the SDK's approval has no room for."""

    action: str | None = None
    arguments: Raw = Raw()
    always: bool = False


class Post(msgspec.Struct, rename="camel"):
    messages: list[UIMessage] = []
    # What the SDK's guide to persistence has a client send in place of its whole history.
    message: UIMessage | None = None
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    # The highest `metadata.turn.revision` that the page showed.
    revision: int | None = None
    # By approval id.
    answers: dict[str, Extras] = {}

    def subject(self) -> UIMessage:
        """The one message that counts. The journal has the rest, and is not overruled."""
        messages = self.messages if self.message is None else [self.message]
        if not messages:
            raise bad_request("messages is empty; send the user's message")
        named = self.message_id if self.trigger == "submit-message" else None
        message = next((message for message in messages if message.id == named), messages[-1])
        inputs.check_count(message.parts, "a message's parts")
        return message

    def decisions(self, reply: Reply) -> Iterator[Decision]:
        errands = dict(reply.errands())
        for part in self.subject().parts:
            approval, errand = part.approval, errands.get(part.tool_call_id or "")
            if errand and part.state in ("output-available", "output-error"):
                error = part.error_text or "" if part.state == "output-error" else None
                yield tool_outcome(errand, bytes(part.output).decode() or "null", error)
            elif part.state == "approval-responded" and approval and approval.approved is not None:
                extras = self.answers.get(approval.id) or Extras()
                question = reply.questions.get(approval.id)
                gate = question.gate if question else None
                action = extras.action or action_for(gate, approval.approved, approval.reason)
                arguments = inputs.small_value(extras.arguments, "an answer's arguments")
                yield Decision(approval.id, action, approval.reason, arguments, extras.always)


def prompt_of(message: UIMessage) -> Message:
    blocks: list[Block] = []
    data_parts = []
    for part in message.parts:
        if part.type == "text":
            blocks.append(TextBlock(part.text or ""))
        elif part.type == "file":
            blocks.append(posted_media(part.media_type, part.url or "", part.filename))
        elif part.type.startswith("data-"):
            data = inputs.small_value(part.data, "a data part")
            data_parts.append(DataPart(part.type.removeprefix("data-"), data, part.id, len(blocks)))
    if message.role != "user" or not blocks:
        raise bad_request("the last message must be a user's, with text or a file")
    metadata = inputs.small_value(message.metadata, "a message's metadata")
    return Message("user", blocks, metadata, tuple(data_parts))
