"""A conversation's history in the form in which a provider takes it."""

import re
from collections.abc import Container, Iterator
from typing import TypeVar

import msgspec

import harness_replay as hr
from harness_replay.integrations._stored import reading
from harness_replay.integrations.sdk_loop.dialect import Dialect, Item
from harness_replay.integrations.sdk_loop.notes import (
    ADDED_KEY,
    REPLY_KEY,
    Added,
    Exact,
    Reply,
    Result,
)
from harness_replay.seam import Conversation, History, HistoryEntry, window

E = TypeVar("E", bound=Exact)
# The role of one public message, and the items that stand for it.
Group = tuple[str, list[Item]]

_CALL_ID = re.compile(r"[\w-]{1,40}", re.ASCII)


async def history_for(
    turn: hr.Turn, dialect: Dialect, passed: Container[str], limit: int | None
) -> list[Item]:
    """`passed` has the keys of the steps that this run of the turn's code has come to."""
    history = await Conversation(turn).history(Reply, Added, Result, limit=limit)
    with reading("the history", turn.session_id):
        return _items(history, turn, dialect, passed, limit)


def _items(
    history: History, turn: hr.Turn, dialect: Dialect, passed: Container[str], limit: int | None
) -> list[Item]:
    writer, own = _Writer(history, dialect), history.first_attempt(turn.id)
    groups: list[Group] = []
    for entry in history.entries:
        step = entry.event
        if isinstance(step, hr.StepDone) and history.first_attempt(step.turn_id or "") == own:
            # Resumed code must see what it saw the first time, since it may keep a list of its own.
            if (step.key or "").startswith((REPLY_KEY, ADDED_KEY)) and step.key not in passed:
                break
            if step.partial:
                continue
        groups += writer.groups_of(entry)
    if limit is not None:
        groups = [groups[place] for place in window([role for role, _ in groups], limit)]
    items = dialect.joined([item for _, items in groups for item in items])
    # A copy, since the notes are shared and a caller may add cache marks.
    return msgspec.json.decode(msgspec.json.encode(items), type=list[Item])


class _Writer:
    def __init__(self, history: History, dialect: Dialect) -> None:
        self._history = history
        self._dialect = dialect
        self._call_ids: set[str] = set()

    def groups_of(self, entry: HistoryEntry) -> Iterator[Group]:
        dialect, note, event_id = self._dialect, entry.note, entry.event.event_id
        if note is not None:
            if isinstance(note, Added) and note.shown_by is None and note.api == dialect.name:
                yield "tool", [note.value]  # A window must not begin with it.
        elif added := self._exact(event_id, Added):
            yield added.value.get("role", "user"), [added.value]
        elif reply := self._exact(event_id, Reply):
            if items := dialect.sent_back(reply.value):
                yield "assistant", items
            if calls := dialect.calls(reply.value):
                yield from self._results(entry, calls)
        else:
            yield from self._from_public(entry)

    def _exact(self, event_id: str | None, kind: type[E]) -> E | None:
        notes = self._history.notes_of(event_id) if event_id else ()
        return next((n for n in notes if isinstance(n, kind) and n.api == self._dialect.name), None)

    def _results(self, entry: HistoryEntry, calls: list[Item]) -> Iterator[Group]:
        dialect, history = self._dialect, self._history
        told = (m.blocks[0] for m in history.messages_of(entry) if m.role == "tool")
        known = zip(history.calls_of(entry), told, strict=False)
        for call in calls:
            call_id = dialect.call_block(call).id
            self._call_ids.add(call_id)
            # The provider's own calls are among the public ones too.
            if (pair := next((pair for pair in known if pair[0][0].id == call_id), None)) is None:
                raise LookupError("a reply has a call that its step does not show")
            (stored, event_id), block = pair
            assert isinstance(block, hr.ToolResultBlock)
            if stored.result is not None and (exact := self._exact(event_id, Result)):
                remark = hr.ToolResultBlock("", block.content[len(stored.result.content) :]).text
                yield "tool", [dialect.with_remark(exact.value, remark)]
            else:
                yield "tool", [self._result(call, block)]

    def _result(self, call: Item, block: hr.ToolResultBlock) -> Item:
        dialect = self._dialect
        content = dialect.content_of(block.content, media=len(dialect.part_types) > 1)
        return dialect.result(call, content, is_error=block.is_error)

    def _from_public(self, entry: HistoryEntry) -> Iterator[Group]:
        """A prompt, a summary, cut-off text, or what another integration stored."""
        calls: list[Item] = []
        for message in self._history.messages_of(entry):
            if message.role == "tool":
                results = (b for b in message.blocks if isinstance(b, hr.ToolResultBlock))
                yield from (("tool", [self._result(calls.pop(0), block)]) for block in results)
                continue
            blocks = [
                self._with_usable_id(block) if isinstance(block, hr.ToolCallBlock) else block
                for block in message.blocks
            ]
            asked = (block for block in blocks if isinstance(block, hr.ToolCallBlock))
            calls = [self._dialect.call_from_public(block) for block in asked]
            if items := self._dialect.from_public(hr.Message(message.role, blocks)):
                yield message.role, items

    def _with_usable_id(self, call: hr.ToolCallBlock) -> hr.ToolCallBlock:
        """Another provider may have left it empty, or repeated it."""
        call_id, number = call.id, len(self._call_ids)
        while call_id in self._call_ids or not _CALL_ID.fullmatch(call_id):
            call_id, number = f"call_{number}", number + 1
        self._call_ids.add(call_id)
        return msgspec.structs.replace(call, id=call_id)
