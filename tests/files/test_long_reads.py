"""A long read takes pages that the kernel has in the event loop, and any other in a thread."""

import errno
import io
import os

import pytest

import harness_replay as hr
from harness_replay.backends.files import snapshot

TEXTS = [f"{n} " + "x" * 10_000 for n in range(400)]


@pytest.fixture(autouse=True)
async def long_journal(sample, monkeypatch):
    monkeypatch.setattr(snapshot, "_WARM_SECONDS", 3600)
    await sample.write(*(TEXTS[n : n + 10] for n in range(0, len(TEXTS), 10)))


@pytest.mark.parametrize("kernel", ["has it", "has a part", "lacks it", "cannot say"])
async def test_every_event_comes_once_whatever_is_in_memory(sample, monkeypatch, kernel):
    flags_seen = []

    def preadv(fd, buffers, offset, flags):
        flags_seen.append(flags)
        if kernel == "cannot say" or (kernel == "lacks it" and len(flags_seen) > 6):
            raise OSError(errno.EOPNOTSUPP if kernel == "cannot say" else errno.EAGAIN, "no")
        is_cut = kernel == "has a part" and len(flags_seen) % 5 == 0
        data = io.BytesIO(os.pread(fd, sum(map(len, buffers)) // (1 + is_cut), offset))
        return sum(data.readinto(buffer) for buffer in buffers)

    monkeypatch.setattr(os, "preadv", preadv, raising=False)
    monkeypatch.setattr(os, "RWF_NOWAIT", 8, raising=False)
    assert await sample.read() == (TEXTS, None)
    assert set(flags_seen) == {os.RWF_NOWAIT}


async def test_a_read_returns_to_memory_after_a_part_that_is_on_disk(sample, monkeypatch):
    asked = []

    def preadv(fd, buffers, offset, flags):
        asked.append(offset)
        if len(asked) == 1:
            raise BlockingIOError
        data = io.BytesIO(os.pread(fd, sum(map(len, buffers)), offset))
        return sum(data.readinto(buffer) for buffer in buffers)

    monkeypatch.setattr(snapshot, "PAGE_BYTES", 100_000)
    monkeypatch.setattr(os, "preadv", preadv, raising=False)
    monkeypatch.setattr(os, "RWF_NOWAIT", 8, raising=False)
    assert await sample.read() == (TEXTS, None)
    assert len(asked) > 30


async def test_damage_in_a_page_from_memory_is_reported_at_its_seq(sample):
    sample.journal.write_bytes(sample.journal.read_bytes().replace(b'"300 x', b'"300 y'))
    texts, error = await sample.read()
    assert (texts, type(error), error.seq) == (TEXTS[:300], hr.ReplayReadError, 302)
