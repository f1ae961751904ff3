"""Exchanges as AG-UI's messages, and gates as its interrupts. No I/O."""

from harness_replay.events import types as ev
from harness_replay.journal.encoding import to_json
from harness_replay.web.conversation.contents import Prompt
from harness_replay.web.conversation.exchanges import Exchange
from harness_replay.web.conversation.parts import (
    SETTLED,
    Data,
    File,
    Part,
    Question,
    Source,
    Text,
    Tool,
)
from harness_replay.web.conversation.values import Json, for_browser, present

_MEDIA_KINDS = ("image", "audio", "video")


def messages_of(exchange: Exchange) -> list[Json]:
    prompts = [_user_message(prompt) for prompt in exchange.prompts if prompt.parts]
    return prompts + ReplyMessages().of(exchange)


def call_id(exchange: Exchange, tool_id: str) -> str:
    """A client looks a call up in the whole thread, and models reuse ids from turn to turn."""
    return f"{tool_id}@{exchange.first_seq}"


class ReplyMessages:
    """Renders a reply again and again, and each of its parts only when that has changed."""

    def __init__(self) -> None:
        self._rendered: dict[Part, tuple[tuple[int, int], list[Json]]] = {}

    def of(self, exchange: Exchange) -> list[Json]:
        if not exchange.has_reply:
            return []
        content = exchange.summary(lambda tool_id: call_id(exchange, tool_id))
        content["metadata"] = for_browser(exchange.reply.metadata)
        messages = [_activity(exchange.reply_id, "turn", content)]
        earlier, self._rendered = self._rendered, {}
        for place, part in enumerate(exchange.reply.parts):
            version, rendered = earlier.get(part, (None, []))
            if version != (place, part.version):
                rendered = _messages_for(part, f"{exchange.reply_id}:{place}", exchange)
            self._rendered[part] = (place, part.version), rendered
            messages += rendered
        return messages


def _messages_for(part: Part, message_id: str, exchange: Exchange) -> list[Json]:
    match part:
        case Text():
            role = "assistant" if part.channel == "text" else "reasoning"
            return [{"id": message_id, "role": role, "content": part.content.text}]
        case File():
            file = present(mediaType=part.media_type, url=part.url, name=part.name)
            return [_activity(message_id, "file", file)]
        case Source(citation=source):
            return [_activity(message_id, "source", present(url=source.url, title=source.title))]
        case Data():
            return [_activity(message_id, part.name, {"data": for_browser(part.data)})]
    assert isinstance(part, Tool)
    return _call_and_result(part, message_id, call_id(exchange, part.id))


def _activity(message_id: str, kind: str, content: Json) -> Json:
    return {"id": message_id, "role": "activity", "activityType": kind, "content": content}


def _call_and_result(tool: Tool, message_id: str, tool_call_id: str) -> list[Json]:
    function = {"name": tool.name, "arguments": bytes(for_browser(tool.input)).decode()}
    call = {"id": tool_call_id, "type": "function", "function": function}
    messages: list[Json] = [{"id": message_id, "role": "assistant", "toolCalls": [call]}]
    if tool.phase in SETTLED:
        result = {"id": f"{message_id}:result", "role": "tool", "toolCallId": tool_call_id}
        error = None if tool.phase == "done" else tool.error
        messages.append(present(**result, content=error or _output(tool), error=error))
    return messages


def _output(tool: Tool) -> object:
    if any(isinstance(part, File) for part in tool.content):
        return [_content_part(part) for part in tool.content]
    if (text := tool.result_text) is not None:
        return text
    return "" if tool.output is None else to_json(tool.output).decode()


def _user_message(prompt: Prompt) -> Json:
    parts = [_content_part(part) for part in prompt.parts if isinstance(part, (Text, File))]
    is_plain = len(parts) == 1 and parts[0]["type"] == "text"
    metadata = prompt.message.metadata
    return present(
        id=prompt.id,
        role="user",
        content=parts[0]["text"] if is_plain else parts,
        metadata=metadata if isinstance(metadata, dict) else None,
    )


def _content_part(part: Text | File) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.content.text}
    kind = part.media_type.partition("/")[0]
    return present(
        type=kind if kind in _MEDIA_KINDS else "document",
        source={"type": "url", "value": part.url, "mimeType": part.media_type},
        metadata=part.name and {"filename": part.name},
    )


def interrupt_of(exchange: Exchange, question: Question) -> Json:
    gate = question.gate
    answer: Json = {"action": {"enum": gate.actions}, "text": {"type": "string"}}
    if gate.editable:
        editable: Json = {name: {} for name in gate.editable}
        answer["arguments"] = {"type": "object", "properties": editable}
    return present(
        id=gate.id,
        reason="tool_call"
        if ev.APPROVE in gate.actions and gate.tool_call_id
        else "input_required",
        message=gate.title,
        toolCallId=call_id(exchange, exchange.reply.tool_for(question).id),
        responseSchema={"type": "object", "properties": answer, "required": ["action"]},
        expiresAt=gate.deadline,
        metadata=question.fields(),
    )
