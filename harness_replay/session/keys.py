"""The ids under which keyed work is stored.

A key becomes a record id, so the journal's own index finds it however old it is, and the rule
that an id is stored once makes the first start, and the first answer, the only one. These
recipes are part of the stored format.
"""

from harness_replay._ids import derived_id
from harness_replay.journal.encoding import mend_text


def checked_key(key: str) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a key must be text, not {type(key).__name__}")
    if not key:
        raise ValueError("a key cannot be empty")
    return mend_text(key)


def turn_started(turn_id: str) -> str:
    return derived_id("turn", turn_id)


def turn_queued(turn_id: str) -> str:
    return derived_id("turn queued", turn_id)


def turn_context(turn_id: str) -> str:
    return derived_id("turn context", turn_id)


def retry_turn(turn_id: str) -> str:
    return derived_id("retry", turn_id)


def subagent_turn(keys_of: str, key: str) -> str:
    return derived_id("subagent", keys_of, key)


def step(keys_of: str, key: str) -> str:
    return derived_id("step", keys_of, key)


def exact_reply(keys_of: str, key: str) -> str:
    return derived_id("exact reply", keys_of, key)


def gate(keys_of: str, key: str) -> str:
    return derived_id("gate", keys_of, key)


def gate_asked_again(gate_id: str) -> str:
    return derived_id("gate asked again", gate_id)


def gate_prepared(gate_id: str) -> str:
    return derived_id("gate prepared", gate_id)


def gate_resolved(gate_id: str) -> str:
    return derived_id("gate resolved", gate_id)


def tool_arguments(keys_of: str, key: str) -> str:
    return derived_id("tool arguments", keys_of, key)


def tool_outcome(keys_of: str, key: str) -> str:
    return derived_id("tool outcome", keys_of, key)


def later_tool_outcome(keys_of: str, key: str) -> str:
    return derived_id("later tool outcome", keys_of, key)


def compaction(keys_of: str, key: str) -> str:
    return derived_id("compaction", keys_of, key)
