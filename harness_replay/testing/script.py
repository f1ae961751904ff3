"""The steps in which a recording is played: whole batches, and the tokens that lead up to them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.messages import TextBlock, ThinkingBlock
from harness_replay.journal.records import EventRecord, FenceRecord, Record, StoredRecord

TOKENS_PER_TEXT = 4

# Records that were stored together, all or none.
Batch = Sequence[StoredRecord]


class Cue(NamedTuple):
    """The writing of a batch or, before that, a `token` of its step at `step_seq`."""

    batch: Batch
    token: ev.TokenDelta | None = None
    step_seq: int = 0


def public_event(record: Record) -> Event | None:
    if isinstance(record, EventRecord) and record.event.visibility == "public":
        return record.event
    return None


def is_first_fence(stored: StoredRecord) -> bool:
    """Opening the played session writes a fence, which stands for this one."""
    return stored.seq == 1 and isinstance(stored.record, FenceRecord)


def script_of(records: Sequence[StoredRecord], *, tokens: bool) -> list[Cue]:
    script: list[Cue] = []
    batch: list[StoredRecord] = []
    for stored in records:
        batch.append(stored)
        if stored.end or is_first_fence(stored) or stored is records[-1]:
            if tokens:
                script += _token_cues(batch)
            script.append(Cue(batch))
            batch = []
    return script


def _token_cues(batch: Batch) -> Iterator[Cue]:
    # Nothing is sent inside a batch, so only a running turn's next step can have been streamed.
    unstreamed: set[str | None] = {None}
    for stored in batch:
        event = public_event(stored.record)
        if isinstance(event, ev.StepDone) and event.turn_id not in unstreamed:
            yield from (Cue(batch, token, stored.seq) for token in _tokens_of(event))
        if isinstance(event, (ev.TurnStarted, ev.TurnResumed, ev.StepDone)):
            unstreamed.add(event.turn_id)


def _tokens_of(step: ev.StepDone) -> Iterator[ev.TokenDelta]:
    """Tokens are never stored, so they are cut from the step's text."""
    blocks = [b for message in step.messages if message.role == "assistant" for b in message.blocks]
    texts: dict[ev.Channel, str] = {
        "thinking": "".join(block.text for block in blocks if isinstance(block, ThinkingBlock)),
        "text": "".join(block.text for block in blocks if isinstance(block, TextBlock)),
    }
    for channel, text in texts.items():
        size = len(text) // TOKENS_PER_TEXT + 1
        for offset in range(0, len(text), size):
            yield ev.TokenDelta(
                loop_id=step.loop_id,
                turn_id=step.turn_id,
                step_id=step.step_id,
                text=text[offset : offset + size],
                channel=channel,
                offset=offset,
            )
