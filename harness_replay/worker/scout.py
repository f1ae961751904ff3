"""Finding the sessions that may have work: by notices, by timers and by looking."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection

from harness_replay import _tasks
from harness_replay._tasks import log
from harness_replay.errors import StoreClosedError
from harness_replay.journal import catalog
from harness_replay.journal.store import Journals
from harness_replay.live.notices import Notices

# The search of all unsettled sessions is a last resort. It gets rarer as they get more.
_SHORTEST_SWEEP_SECONDS = 60.0
_SWEEP_SECONDS_PER_SESSION = 0.2
# Covers a commit that began before a look and ended after it.
_OVERLAP_SECONDS = 5.0


class Scout:
    """Calls `found` with each session that deserves a look. It may name one needlessly."""

    def __init__(
        self, journals: Journals, notices: Notices, seconds: float, found: Callable[[str], None]
    ) -> None:
        self._journals = journals
        self._notices = notices
        self._seconds = seconds
        self._found = found
        # The version at which each session was last handed on.
        self._versions: dict[str, object] = {}
        # Their release may leave work without writing anything.
        self._held: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._missed = asyncio.Event()
        self._closed = False
        notices.subscribe(self._notice)
        self._task = _tasks.background(self._patrol())

    def remind(self, session_id: str, seconds: float) -> None:
        """Find the session again after a while, whether it changes or not."""
        if timer := self._timers.pop(session_id, None):
            timer.cancel()
        if not self._closed:
            loop = asyncio.get_running_loop()
            self._timers[session_id] = loop.call_later(seconds, self._ring, session_id)

    def await_release(self, session_id: str) -> None:
        """Find it again as soon as a look shows its lease to be free."""
        self._versions.pop(session_id, None)
        self._held.add(session_id)

    async def aclose(self) -> None:
        self._closed = True
        self._notices.unsubscribe(self._notice)
        while self._timers:
            self._timers.popitem()[1].cancel()
        await _tasks.stop(self._task)

    def _ring(self, session_id: str) -> None:
        del self._timers[session_id]
        self._found(session_id)

    def _notice(self, session_id: str | None) -> None:
        if session_id is None:
            self._missed.set()
        else:
            self._found(session_id)

    async def _patrol(self) -> None:
        looked_at = sweep_at = time.monotonic()
        failing = False
        while True:
            began = time.monotonic()
            self._missed.clear()
            try:
                reader = self._journals.reader
                await reader.relay.start()
                if began >= sweep_at:
                    ids = await reader.unsettled_ids()
                    await self._look_at(ids)
                    self._versions = {i: self._versions[i] for i in self._versions.keys() & ids}
                    rest = max(_SHORTEST_SWEEP_SECONDS, _SWEEP_SECONDS_PER_SESSION * len(ids))
                    sweep_at = began + rest
                else:
                    since = began - looked_at + _OVERLAP_SECONDS
                    await self._look_at(await self._journals.backend.active_ids(since))
                looked_at, failing = began, False
            except StoreClosedError:
                return
            except Exception as error:
                if not failing:
                    log.warning("the search for turns to run failed, and goes on: %r", error)
                failing = True
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._seconds):
                    await self._missed.wait()

    async def _look_at(self, session_ids: Collection[str]) -> None:
        for page in catalog.in_pages(list(self._held.union(session_ids))):
            for session_id, head in (await self._journals.reader.heads(page)).items():
                if head.held:
                    self.await_release(session_id)
                    continue
                self._held.discard(session_id)
                if not head.deleted and self._versions.get(session_id) != head.version:
                    self._versions[session_id] = head.version
                    self._found(session_id)
