"""The blocks of one stored event's messages, as parts. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.messages import (
    Block,
    DataPart,
    MediaBlock,
    Message,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
)
from harness_replay.web.conversation.media import Links, safe_url, shown_messages
from harness_replay.web.conversation.parts import Data, File, Part, Source, Text
from harness_replay.web.conversation.reply import Reply


@dataclass
class Prompt:
    """A user's message."""

    id: str
    event_id: str
    message: Message
    parts: list[Part]


class Contents:
    def __init__(self, event: Event, seq: int, links: Links) -> None:
        self._event = event
        self._seq = seq
        self._links = links
        self._messages = shown_messages(event)
        self._streamed = (event.streamed or None) if isinstance(event, ev.StepDone) else None
        # The part that was added last.
        self._last: Part | None = None

    def prompt(self, message_id: str | None, number: int) -> Prompt:
        message, event_id = self._messages[number], self._event.event_id
        placed: list[tuple[int, Part]] = [(d.position, self._data(d)) for d in message.data_parts]
        for place, block in enumerate(message.blocks):
            if part := self._part(block, number, place):
                placed.append((place, part))
        parts = [part for _, part in sorted(placed, key=lambda pair: pair[0])]
        return Prompt(message_id or f"{event_id}:{number}", event_id, message, parts)

    def result(self, number: int, place: int) -> list[Text | File]:
        block = self._messages[number].blocks[place]
        content = block.content if isinstance(block, ToolResultBlock) else []
        return [part for n, b in enumerate(content) if (part := self._part(b, number, place, n))]

    def add_streamed_text(self, reply: Reply) -> None:
        """Live readers had all of it before they learned of the step's other blocks."""
        if self._streamed is None:
            return
        for part in self._texts():
            part.at = self._streamed.first_token_at
            if not _joins(self._last, part):
                reply.insert(part, new_step=self._last is None)
                self._last = part

    def add_block(self, reply: Reply, number: int, place: int) -> None:
        part = self._part(self._messages[number].blocks[place], number, place)
        if part is None or (isinstance(part, Text) and (self._streamed or not part.content.chars)):
            return
        if not (reply.parts[-1:] == [self._last] and _joins(self._last, part)):
            reply.append(part, new_step=self._last is None)
            self._last = part

    def add_extras(self, reply: Reply, number: int) -> None:
        """An assistant message's sources, data and metadata."""
        message, event = self._messages[number], self._event
        cited = (c for block in message.blocks if type(block) is TextBlock for c in block.citations)
        for citation in {c.url: c for c in cited if safe_url(c.url)}.values():
            reply.append(Source(at=event.created_at, event_id=event.event_id, citation=citation))
        for data in message.data_parts:
            reply.set_data(self._data(data))
        if isinstance(message.metadata, dict):
            reply.metadata = _merged(reply.metadata, message.metadata)

    def _texts(self) -> Iterator[Text]:
        for message in self._messages:
            for block in message.blocks if message.role == "assistant" else ():
                if isinstance(block, (TextBlock, ThinkingBlock)) and block.text:
                    yield self._text(block)

    def _part(self, block: Block, *place: int) -> Text | File | None:
        if isinstance(block, (TextBlock, ThinkingBlock)):
            return self._text(block)
        if not isinstance(block, MediaBlock):
            return None
        return File(
            at=self._event.created_at,
            event_id=self._event.event_id,
            media_type=block.media_type,
            url=self._links.url(block, (self._seq, *place)),
            name=block.name,
        )

    def _text(self, block: TextBlock | ThinkingBlock) -> Text:
        channel: ev.Channel = "text" if isinstance(block, TextBlock) else "thinking"
        part = Text(at=self._event.created_at, event_id=self._event.event_id, channel=channel)
        part.content.add(block.text)
        return part

    def _data(self, part: DataPart) -> Data:
        at, event_id = self._event.created_at, self._event.event_id
        return Data(at=at, event_id=event_id, name=part.name, id=part.id, data=part.data)


def _merged(old: Any, new: Any) -> Any:
    """As a client merges what it is sent."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def _joins(last: Part | None, part: Part) -> bool:
    """Tokens do not say where one block ends, so neighbouring blocks are one part."""
    if isinstance(last, Text) and isinstance(part, Text) and last.channel == part.channel:
        last.content.add(part.content.text)
        return True
    return False
