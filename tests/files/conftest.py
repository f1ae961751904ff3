import shutil

import pytest

import harness_replay as hr
from tests.support.events import EVENTS, Note, read_to_error


class Sample:
    """A closed store with one session, whose journal a test may spoil."""

    def __init__(self, root):
        self.root = root
        self.journal = root / "sessions" / "chat.jsonl"
        self.sizes = []

    def connect(self, **options):
        return hr.connect(self.root, events=EVENTS, **options)

    async def write(self, *batches, **options):
        async with self.connect(**options) as harness, harness.session("chat") as session:
            for batch in batches:
                await session.publish(*(Note(text=text) for text in batch))
                self.sizes.append(self.journal.stat().st_size)
        return self.journal.read_bytes()

    async def read(self, after=0):
        async with self.connect(read_only=True) as harness:
            seen, error = await read_to_error(harness.history("chat", after))
        return [event.text for event, _ in seen], error

    def drop_caches(self):
        shutil.rmtree(self.root / "cache", ignore_errors=True)


@pytest.fixture
def sample(tmp_path):
    return Sample(tmp_path / "store")
