"""The items of one run inside one turn.

The SDK hands a response to its session only after the response's tools have run. A crash in a tool
would leave no trace of the call, so a response is stored ahead, and left out when the SDK hands it
over. What the SDK never hands over, because a filter or a guardrail withheld it, is dropped from
the history. So the history ends up as `SQLiteSession` would have it.
"""

import json
from collections.abc import Awaitable, Callable, Iterable

from harness_replay import Event, StepDone, Turn
from harness_replay.integrations.openai_agents import history, items
from harness_replay.integrations.openai_agents.history import StoredItem
from harness_replay.integrations.openai_agents.items import Item
from harness_replay.integrations.openai_agents.notes import (
    NOTES,
    DroppedNote,
    ItemsNote,
    KeptNote,
    Place,
    Thread,
)
from harness_replay.integrations.openai_agents.shown import identity, shown
from harness_replay.seam import Conversation, History, start_id, store_step


def is_own(known: History, turn: Turn, turn_id: str | None) -> bool:
    """Whether this is the turn's id, or that of an earlier attempt of it."""
    return turn_id is not None and known.first_attempt(turn_id) == known.first_attempt(turn.id)


class Recorder:
    def __init__(self, turn: Turn, thread: Thread) -> None:
        self.turn = turn
        self.conversation = Conversation(turn)
        # The items that are stored, and that the SDK has yet to hand over.
        self.ahead: list[StoredItem] = []
        # The ids of the calls whose next output is no result.
        self.errors: set[str] = set()
        # The ids of the calls whose output the SDK has handed over.
        self.answered: set[str] = set()
        # A final answer that a guardrail may yet refuse, and the function that stores it.
        self.held: tuple[list[Item], Callable[[], Awaitable[None]]] | None = None
        # While true, a compaction has taken in whatever the SDK hands over.
        self.is_compacted = False
        self._thread = thread
        self._input: list[Place | None] = []
        self._input_is_next = False
        # By identity, the step that shows each item that was stored ahead.
        self._shown: dict[str, str | None] = {}
        # The steps of the replies that the SDK has not handed over as they are.
        self._unconfirmed: list[str] = []

    def expect(self, stored: list[StoredItem], input: Iterable[StoredItem] | None = None) -> None:
        """The SDK will hand over these items, after the run's `input` if it has yet to."""
        self.ahead = stored
        self._note_shown(history.decoded(self.conversation, stored), [s.shown_by for s in stored])
        if input is not None:
            self._input = [item.place for item in input]
            self._input_is_next = bool(self._input)

    def replied(self, output: list[Item], texts: list[str], step_id: str, *, is_new: bool) -> None:
        if step_id in self._unconfirmed:
            return
        self._note_shown(output, [step_id] * len(output))
        self._unconfirmed.append(step_id)
        if is_new:
            self.is_compacted = False
            self.ahead += (
                StoredItem(text, (step_id, index), step_id, self.turn.id)
                for index, text in enumerate(texts)
            )

    async def release(self) -> None:
        """The run has gone on, so no guardrail has refused the answer that was held."""
        held, self.held = self.held, None
        if held is not None:
            await held[1]()

    async def before_model_call(self) -> None:
        self._input_is_next = False
        await self.release()

    async def get_items(self, limit: int | None) -> list[Item]:
        ahead = {item.place for item in self.ahead}
        listed = await history.read_items(self.conversation, limit, ahead)
        decoded = history.decoded(self.conversation, history.latest(listed, limit))
        return items.without_silence(decoded)

    async def add_items(self, new: list[Item]) -> None:
        if not new or self.is_compacted:
            return
        if self._input_is_next:
            await self._take_input(new)
            return
        if self.held and {*map(identity, self.held[0])} <= {*map(identity, new)}:
            await self.release()
        texts = [items.dump(self._with_remark(item)) for item in new]
        known = 0
        while known < min(len(new), len(self.ahead)) and _same(self.ahead[known], texts[known]):
            known += 1
        confirmed = {item.shown_by for item in self.ahead[:known]}
        del self.ahead[:known]
        confirmed -= {item.shown_by for item in self.ahead}
        self._unconfirmed = [step for step in self._unconfirmed if step not in confirmed]
        if known < len(new):
            await self._store(new[known:], texts[known:])
        self.answered.update(items.call_id_of(item) for item in new if items.is_output(item))

    async def replace_items(self, new: list[Item]) -> None:
        if not self.is_compacted:
            await self.turn.publish(history.snapshot(new))

    async def show_results(self, outputs: list[Item], key: str) -> None:
        """Show the results that a handoff's filter kept from the session."""
        unseen = [
            output
            for output in outputs
            if items.call_id_of(output) not in self.answered and identity(output) not in self._shown
        ]
        if unseen and not self.is_compacted:
            note = ItemsNote(items=[])
            await store_step(self.turn, shown(unseen, self.errors), note, key=key)
            self._note_shown(unseen, [note.shown_by] * len(unseen))

    async def finish(self) -> None:
        """The SDK will hand over nothing more."""
        await self.release()
        if dropped := self._drop_ahead():
            await self.turn.publish(*dropped)

    async def take_back(self, *, keep_input: bool) -> None:
        """A guardrail has tripped. Only what the SDK has handed over stays, for readers too."""
        await self.conversation.in_order(lambda: self._take_back(keep_input))

    async def _take_back(self, keep_input: bool) -> None:
        known = await self.conversation.history(*NOTES, limit=1)
        live = await history.live_items(self.conversation, known)
        own = [item for item in live if is_own(known, self.turn, item.turn_id)]
        refused = (n for n, item in enumerate(own) if item.shown_by in self._unconfirmed)
        start = next(refused, len(own))
        ahead = {item.place for item in self.ahead}
        kept = [item for item in own[start:] if item.place not in ahead]
        header = {"loop_id": self.turn.loop_id, "turn_id": self.turn.id}
        events = history.removal(own[start:], *self._unconfirmed, **header)
        if keep_input and all(item.place in self._input for item in own[:start]):
            # The model did reply, so the turn is not one to leave out of the history.
            given = [item._replace(shown_by=None) for item in own[:start]]
            events += history.removal(given, loop_id=self.turn.loop_id)
            for item in own[:start]:
                note = KeptNote(items=[item.text], shown_by=item.shown_by, turn_id=self.turn.id)
                events.append(note.event(loop_id=self.turn.loop_id))
        events += history.one_by_one(history.decoded(self.conversation, kept), **header)
        if events:
            await self.conversation.publish(*events)

    async def _take_input(self, new: list[Item]) -> None:
        """A `session_input_callback` may have rewritten it, for the model and not for readers."""
        self._input_is_next = False
        texts = [items.dump(item) for item in new]
        given, later = self.ahead[: len(texts)], self.ahead[len(texts) :]
        if len(given) == len(texts) and all(map(_same, given, texts)):
            self.ahead = later
            return
        shown_by = next((item.shown_by for item in self.ahead if item.shown_by), None)
        note = ItemsNote(items=texts, shown_by=shown_by or start_id(self.turn.id)).event()
        self._input = [(note.event_id, index) for index in range(len(texts))]
        await self.turn.publish(*self._drop_ahead(), note)

    async def _store(self, new: list[Item], texts: list[str]) -> None:
        """Store items in one batch, with a step for those that no step shows yet."""
        notes: list[ItemsNote] = []
        unseen: list[Item] = []
        for item, text in zip(new, texts, strict=True):
            shown_by = self._shown.get(identity(item))
            if shown_by is None:
                unseen.append(json.loads(items.dump(item)))
            if not notes or notes[-1].shown_by != shown_by:
                notes.append(ItemsNote(items=[], shown_by=shown_by))
            notes[-1].items.append(text)
        messages = shown(unseen, self.errors)
        step = [StepDone(messages=messages)] if messages else []
        for note in notes if messages else ():
            note.shown_by = note.shown_by or step[0].event_id
        await self.turn.publish(*step, *self._drop_ahead(), *(note.event() for note in notes))

    def _drop_ahead(self) -> list[Event]:
        places, self.ahead = [item.place for item in self.ahead if item.place], []
        return [DroppedNote(places=places).event()] if places else []

    def _note_shown(self, listed: list[Item], steps: list[str | None]) -> None:
        self._shown.update(zip(map(identity, listed), steps, strict=True))

    def _with_remark(self, item: Item) -> Item:
        if not items.is_output(item):
            return item
        return items.with_remark(item, self._thread.remarks.get(items.call_id_of(item)))


def _same(stored: StoredItem, text: str) -> bool:
    return stored.text == text or bool(json.loads(stored.text) == json.loads(text))
