"""Small stores in Go's format, and the sample stores that Go itself wrote."""

import base64
import hashlib
import json
import struct
import uuid
from pathlib import Path

import google_crc32c
import pytest

import harness_replay as hr

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "looprig"
needs_samples = pytest.mark.skipif(
    not SAMPLES.is_dir(), reason="the sample stores that Go wrote are not beside this checkout"
)

SESSION, LOOP, OTHER_LOOP, TURN, STEP, GATE = (str(uuid.UUID(int=0xA0 + n)) for n in range(6))
NIL = str(uuid.UUID(int=0))
IN_TURN = {"loop_id": LOOP, "turn_id": TURN, "step_id": STEP}


def frame(seq, payload):
    return struct.pack("<IIQ", len(payload), google_crc32c.value(payload), seq) + payload


def envelope(kind, record_id, body, **others):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = {"v": 1, "kind": kind, "id": record_id, "body": base64.b64encode(data).decode()}
    return json.dumps(fields | others).encode()


def body(type_, **fields):
    return {"type": type_, "v": 1, "event_id": str(uuid.uuid4()), "session_id": SESSION} | fields


def event(type_="SessionIdle", **fields):
    made = body(type_, **fields)
    return envelope("event", made["event_id"], made)


def said(role, text, **fields):
    return {"role": role, "blocks": [{"type": "text", "Text": text}]} | fields


FENCE = envelope("fence", "1", {"epoch": 1})


class GoStore:
    def __init__(self, root, suffix=".log", session=SESSION):
        self.root = root
        self.target = f"looprig:{root}"
        self.ledger = root / "streams" / "sessions" / f"{session}{suffix}"
        self.ledger.parent.mkdir(parents=True, exist_ok=True)

    def write(self, *payloads):
        self.ledger.write_bytes(b"".join(frame(n, p) for n, p in enumerate(payloads, 1)))
        return self

    def append(self, data):
        with self.ledger.open("ab") as file:
            file.write(data)

    def offload(self, payload, suffix="", *, outer_id=None, **pointer):
        """Store a blob, and give the envelope that points to it."""
        digest = hashlib.sha256(payload).hexdigest()
        key = f"sessions/{SESSION}/blobs/{digest}"
        self.blob = self.root / "blobs" / f"{key}{suffix}"
        self.blob.parent.mkdir(parents=True, exist_ok=True)
        self.blob.write_bytes(payload)
        fields = {"key": key, "size": len(payload), "sha256": digest} | pointer
        return envelope("blobptr", outer_id or json.loads(payload)["id"], fields)


async def drain(cursor):
    """The items, and the error that ended them, which must come again on a later call."""
    items = []
    try:
        async for item in cursor:
            items.append(item)
    except hr.ReplayError as error:
        with pytest.raises(type(error)) as again:
            await anext(cursor)
        assert again.value.seq == error.seq
        return items, (type(error), error.seq)
    return items, None


async def read(target, session=SESSION, view="records", *, first=1, loop=None, unknown="raise"):
    async with hr.connect(target, unknown=unknown) as harness:
        opener = {
            "public": harness.store.open_event_replayer,
            "internal": harness.store.open_internal_event_replayer,
            "records": harness.store.open_internal_record_replayer,
        }[view]
        replayer = opener(session, hr.StoreReplayRequest(from_seq=first))
        return await drain(await replayer.open(hr.ReplayRequest(loop_id=loop)))


async def outcome(target, *args, **options):
    items, error = await read(target, *args, **options)
    return [seq for _, seq in items], error
