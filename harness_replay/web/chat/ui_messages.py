"""Exchanges as the SDK's `UIMessage`s. No I/O."""

from harness_replay.web.conversation.contents import Prompt
from harness_replay.web.conversation.exchanges import Exchange
from harness_replay.web.conversation.parts import Data, File, Part, Phase, Source, Text, Tool
from harness_replay.web.conversation.values import Json, for_browser, present

STEP_START: Json = {"type": "step-start"}

_STATES: dict[Phase, str] = {
    "running": "input-available",
    "in browser": "input-available",
    "asking": "approval-requested",
    "approved": "approval-responded",
    "done": "output-available",
    "denied": "output-denied",
    "failed": "output-error",
}


def messages_of(exchange: Exchange) -> list[Json]:
    messages = [_user_message(prompt) for prompt in exchange.prompts if prompt.parts]
    if exchange.has_reply:
        reply = {"metadata": metadata_of(exchange), "parts": ReplyParts().of(exchange)}
        messages.append({"id": exchange.reply_id, "role": "assistant", **reply})
    return messages


def metadata_of(exchange: Exchange) -> Json:
    own = exchange.reply.metadata.items()
    metadata = {key: for_browser(value) for key, value in own if key != "__proto__"}
    return metadata | {"turn": exchange.summary()}


class ReplyParts:
    """Renders a reply again and again, and each of its parts only when that has changed."""

    def __init__(self) -> None:
        self._rendered: dict[Part, tuple[int, Json]] = {}

    def of(self, exchange: Exchange) -> list[Json]:
        parts, earlier, self._rendered = [STEP_START], self._rendered, {}
        for part in exchange.reply.parts:
            if part.starts_step and len(parts) > 1:
                parts.append(STEP_START)
            version, rendered = earlier.get(part, (-1, {}))
            if version != part.version:
                rendered = _reply_part(part)
            self._rendered[part] = part.version, rendered
            # A client keeps the id of a stream's reasoning.
            is_reasoning = rendered["type"] == "reasoning"
            parts.append(rendered | {"id": str(len(parts))} if is_reasoning else rendered)
        return parts


def _user_message(prompt: Prompt) -> Json:
    parts = [
        _plain(part) | ({"filename": part.name} if isinstance(part, File) and part.name else {})
        for part in prompt.parts
    ]
    message: Json = {"id": prompt.id, "role": prompt.message.role, "parts": parts}
    if prompt.message.metadata is not None:
        message["metadata"] = for_browser(prompt.message.metadata)
    return message


def _reply_part(part: Part) -> Json:
    if isinstance(part, Text):
        return _plain(part) | {"state": "streaming" if part.streaming else "done"}
    return _tool(part) if isinstance(part, Tool) else _plain(part)


def _plain(part: Part) -> Json:
    match part:
        case Text():
            kind = "text" if part.channel == "text" else "reasoning"
            return {"type": kind, "text": part.content.text}
        case File():
            return {"type": "file", "mediaType": part.media_type, "url": part.url}
        case Source(citation=source):
            fields = {"sourceId": source.url, "url": source.url, "title": source.title}
            return present(type="source-url", **fields)
    assert isinstance(part, Data)
    return present(type=f"data-{part.name}", id=part.id, data=for_browser(part.data))


def _tool(tool: Tool) -> Json:
    phase = tool.phase
    return present(
        type=f"tool-{tool.name}",
        toolCallId=tool.id,
        state=_STATES[phase],
        title=tool.question and tool.question.gate.title,
        input=for_browser(tool.input),
        output=for_browser(_output(tool)) if phase == "done" else None,
        errorText=tool.error if phase == "failed" else None,
        # This keeps the client from running the tool itself, and from posting its output.
        providerExecuted=phase != "in browser",
        approval=_approval(tool),
    )


def _output(tool: Tool) -> object:
    if any(isinstance(part, File) for part in tool.content):
        return [_plain(part) for part in tool.content]
    return tool.output


def _approval(tool: Tool) -> Json | None:
    """Only in the states in which the SDK's schema allows it. The metadata has every gate."""
    if (question := tool.question) is None:
        return None
    if question.answer is None:
        return {"id": question.gate.id}
    granted = question.status in ("approved", "answered")
    if not granted and tool.phase != "denied":
        return None
    return present(id=question.gate.id, approved=granted, reason=question.answer.text)
