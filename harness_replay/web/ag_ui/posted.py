"""What an AG-UI client posts. No I/O."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Raw

from harness_replay.events import types as ev
from harness_replay.events.messages import Block, Message, TextBlock
from harness_replay.web import inputs
from harness_replay.web.ag_ui.messages import call_id
from harness_replay.web.conversation.answering import Decision, action_for, tool_outcome
from harness_replay.web.conversation.exchanges import Exchange
from harness_replay.web.conversation.media import posted_media
from harness_replay.web.problems import bad_request


class Address(msgspec.Struct, rename="camel"):
    """All that is read of a post until its sender is known to be allowed."""

    thread_id: str


class Source(msgspec.Struct, rename="camel", gc=False):
    type: Literal["data", "url"]
    value: str
    mime_type: str = "application/octet-stream"


class ContentPart(msgspec.Struct, gc=False):
    type: str
    text: str = ""
    source: Source | None = None
    metadata: Raw = Raw()


class PostedMessage(msgspec.Struct, rename="camel", gc=False):
    id: str
    role: str
    content: Raw = Raw()
    tool_call_id: str | None = None
    error: str | None = None
    metadata: Raw = Raw()

    def parts(self) -> list[ContentPart]:
        content = inputs.Body(bytes(self.content) or b'""').decode(str | list[ContentPart])
        parts = [ContentPart("text", content)] if isinstance(content, str) else content
        inputs.check_count(parts, "a message's parts")
        return parts


class Answer(msgspec.Struct):
    approved: bool | None = None
    action: str | None = None
    text: str | None = None
    arguments: Raw = Raw()
    always: bool = False


class ResumeEntry(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: bool | str | Answer | None = None

    def decision(self, gate: ev.Gate | None) -> Decision:
        answer = Answer(False) if self.status == "cancelled" else self.payload
        if isinstance(answer, bool):
            answer = Answer(answer)
        elif isinstance(answer, str):
            is_action = gate is not None and answer in gate.actions and answer != ev.FREE_ANSWER
            answer = Answer(action=answer) if is_action else Answer(None, ev.FREE_ANSWER, answer)
        if answer is None or (answer.action is None and answer.approved is None):
            raise bad_request("a resolved interrupt's payload needs an action, or approved")
        action = answer.action or action_for(gate, bool(answer.approved), answer.text)
        arguments = inputs.small_value(answer.arguments, "an answer's arguments")
        return Decision(self.interrupt_id, action, answer.text, arguments, answer.always)


class Props(msgspec.Struct):
    # The last message takes the place of the one with its id, and of all that followed.
    replace: bool = False
    revision: int | None = None


class RunInput(msgspec.Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[PostedMessage] = []
    resume: list[ResumeEntry] | None = None
    forwarded_props: Raw = Raw()

    @property
    def props(self) -> Props:
        """The application's own may have any shape."""
        data = bytes(self.forwarded_props)
        return inputs.Body(data).decode(Props) if data.startswith(b"{") else Props()

    @property
    def user_message(self) -> PostedMessage | None:
        return self.messages[-1] if self.messages and self.messages[-1].role == "user" else None

    def tool_outcomes(self, exchange: Exchange) -> Iterator[Decision]:
        errands = {call_id(exchange, tool_id): gate for tool_id, gate in exchange.reply.errands()}
        for message in self.messages:
            if message.role == "tool" and (gate := errands.pop(message.tool_call_id or "", None)):
                output = "".join(part.text for part in message.parts())
                yield tool_outcome(gate, output, message.error)


def prompt_of(message: PostedMessage) -> Message:
    if not (blocks := list(map(_block, message.parts()))):
        raise bad_request("the user's message needs text or a file")
    return Message("user", blocks, inputs.small_value(message.metadata, "a message's metadata"))


def _block(part: ContentPart) -> Block:
    if part.type == "text":
        return TextBlock(part.text)
    if (source := part.source) is None:
        raise bad_request(f"a part of the type {part.type!r} needs a source")
    metadata: Any = inputs.small_value(part.metadata, "a part's metadata")
    name = metadata.get("filename") if isinstance(metadata, dict) else None
    url = source.value if source.type == "url" else f"data:;base64,{source.value}"
    return posted_media(source.mime_type, url, name if isinstance(name, str) else None)
