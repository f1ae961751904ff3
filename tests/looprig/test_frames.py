import struct

import pytest

import harness_replay as hr
from harness_replay.backends.looprig import frames, ledger
from tests.looprig.stores import FENCE, SESSION, drain, envelope, event, frame, outcome

FRAMES = [frame(seq, envelope("fence", str(seq), {"epoch": seq})) for seq in (1, 2, 3)]
WHOLE = b"".join(FRAMES)
SIZE = len(FRAMES[0])


def with_header(data, **changes):
    fields = dict(zip(("length", "crc", "seq"), struct.unpack_from("<IIQ", data), strict=True))
    return struct.pack("<IIQ", *(fields | changes).values()) + data[16:]


async def test_every_truncation_ends_cleanly_after_the_whole_frames(go):
    for size in range(len(WHOLE) + 1):
        go.ledger.write_bytes(WHOLE[:size])
        assert await outcome(go.target) == (list(range(1, size // SIZE + 1)), None), size


async def test_every_flipped_bit_is_an_error_at_its_frame(go):
    go.write()
    async with hr.connect(go.target) as harness:
        for bit in range(len(WHOLE) * 8):
            data = bytearray(WHOLE)
            data[bit // 8] ^= 1 << bit % 8
            go.ledger.write_bytes(data)
            items, error = await drain(harness._journals.records(SESSION, 1))
            intact = bit // 8 // SIZE
            assert (len(items), error) == (intact, (hr.ReplayReadError, intact + 1)), bit


LONG = with_header(FRAMES[1], length=60_000)
DAMAGED = {
    "long, last": LONG,
    "long, then zeros": LONG + bytes(512),
    "long, then a torn header": LONG + FRAMES[2][:5],
    "long, then a torn payload": LONG + FRAMES[2][:-9],
    "long and a wrong checksum, then a frame": with_header(LONG, crc=1) + FRAMES[2],
    "above the limit, last": with_header(FRAMES[1][:20], length=frames.MAX_PAYLOAD_BYTES + 1),
    "a skipped seq": FRAMES[2],
    "a repeated seq": FRAMES[0],
    "a wrong seq on a short frame": FRAMES[2][:-9],
    "a zeroed frame, then a frame": bytes(SIZE) + FRAMES[2],
    "many zeros, then a byte": bytes(600_000) + b"x",
    "a payload whose end is zeroed": FRAMES[1][:-9] + bytes(9),
}
UNFINISHED = {
    "a few zeros": bytes(7),
    "many zeros": bytes(600_000),
    "a header alone": FRAMES[1][:16],
    "a short payload that ends in zeros": FRAMES[1][:30] + bytes(9),
    "a short payload with a zeroed sector": LONG[:30] + bytes(512) + b"abc",
    "the longest length": with_header(FRAMES[1][:20], length=frames.MAX_PAYLOAD_BYTES),
}


@pytest.mark.parametrize("case", [*DAMAGED, *UNFINISHED])
async def test_damage_is_told_from_an_unfinished_write(go, case):
    go.ledger.write_bytes(FRAMES[0] + (DAMAGED | UNFINISHED)[case])
    error = (hr.ReplayReadError, 2) if case in DAMAGED else None
    assert await outcome(go.target) == ([1], error)
    assert await outcome(go.target, first=3) == ([], error)


async def test_an_empty_payload_is_a_decode_error(go):
    assert await outcome(go.write(FENCE, b"", FENCE).target) == ([1], (hr.ReplayDecodeError, 2))


async def test_any_start_works_across_pages_and_scans(go, monkeypatch):
    monkeypatch.setattr(ledger, "PAGE_BYTES", 700)
    monkeypatch.setattr(ledger, "SCAN_BYTES", 2000)
    go.write(*(event() for _ in range(30)))
    for first in range(1, 33):
        assert await outcome(go.target, first=first) == (list(range(first, 31)), None)


async def test_reading_and_following_check_each_frame_a_fixed_number_of_times(go, monkeypatch):
    checked = []
    monkeypatch.setattr(ledger, "PAGE_BYTES", 700)
    monkeypatch.setattr(
        ledger, "read_frame", lambda file, seq: checked.append(seq) or frames.read_frame(file, seq)
    )
    go.write(*(event() for _ in range(50)))
    async with hr.connect(go.target) as harness:
        assert len([item async for item in harness.history(SESSION)]) == 50
        for seq in range(51, 61):
            go.append(frame(seq, event()))
            assert [n async for _, n in harness.history(SESSION, after=seq - 1)] == [seq]
    assert sorted(checked) == sorted([*range(1, 61)] * 2)


@pytest.mark.parametrize("change", ["cut", "remove"])
async def test_losing_records_under_an_open_cursor_is_no_clean_end(go, change):
    go.ledger.write_bytes(WHOLE)
    async with hr.connect(go.target) as harness:
        cursor = await harness.store.open_internal_record_replayer(SESSION).open()
        go.ledger.write_bytes(WHOLE[:SIZE]) if change == "cut" else go.ledger.unlink()
        items, error = await drain(cursor)
    assert error == (hr.ReplayReadError, len(items) + 1)


async def test_a_replaced_ledger_is_checked_afresh(go):
    go.ledger.write_bytes(WHOLE)
    async with hr.connect(go.target) as harness:
        assert await harness.store.tip(SESSION) == 3
        go.write(*(event() for _ in range(5)))
        assert await harness.store.tip(SESSION) == 5
        go.write(FENCE)
        assert await harness.store.tip(SESSION) == 1
