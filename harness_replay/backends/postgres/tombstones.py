"""The head of a deleted session stays, with a hash in place of its id, to retire that id."""

from harness_replay._ids import RETIRED_PREFIX
from harness_replay.backends.postgres.database import DURABLY

# No session's id has a control character, so a tombstone's name is never one.
MARK = "chr(1)"


def tombstone_of(session_id: str) -> str:
    """SQL for `retired_name`, after the mark."""
    data = f"convert_to('{RETIRED_PREFIX}' || {session_id}, 'UTF8')"
    return f"""({MARK} || encode(sha256({data}), 'hex') COLLATE "C")"""


def head_named(session_id: str) -> str:
    """A condition and an order. The first release can make a session beside its tombstone."""
    return f"id IN ({session_id}, {tombstone_of(session_id)}) ORDER BY id LIMIT 1"


def is_free(session_id: str) -> str:
    return f"NOT EXISTS (SELECT FROM $schema.sessions t WHERE t.id = {tombstone_of(session_id)})"


# The first release leaves a deleted session's id as it is.
HIDE_IDS = f"""
DELETE FROM $schema.sessions s WHERE state = 'deleted' AND NOT {is_free("s.id")};
UPDATE $schema.sessions s SET id = {tombstone_of("s.id")}
WHERE state = 'deleted' AND left(id, 1) <> {MARK}
"""

RETIRED_NAMES = f"""
SELECT name FROM (
    (SELECT substr(id, 2) FROM $schema.sessions
     WHERE id > {MARK} || $1 AND id < chr(2) ORDER BY id LIMIT $2)
    UNION SELECT substr({tombstone_of("id")}, 2) FROM $schema.sessions
    WHERE state <> 'live' AND id >= chr(2)
) retired(name) WHERE name > $1 ORDER BY name LIMIT $2
"""

RETIRE = f"""
INSERT INTO $schema.sessions (id, state)
SELECT {MARK} || name, 'deleted' FROM unnest($1::text[]) name WHERE {DURABLY}
ON CONFLICT DO NOTHING
"""
