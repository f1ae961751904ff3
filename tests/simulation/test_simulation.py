import asyncio
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import harness_replay as hr
from harness_replay.adapter import stream
from harness_replay.adapter.repair import Repair
from harness_replay.backends.files import backend, disk, lines
from harness_replay.backends.files.journal_file import JournalFile
from harness_replay.backends.files.lease import Appender
from harness_replay.backends.sqlite_index import index
from harness_replay.events.open_turns import OpenTurns
from harness_replay.journal import cursor, views
from harness_replay.live.router import Router
from harness_replay.operations import forking
from harness_replay.session import run
from harness_replay.session.models import ModelWork
from harness_replay.session.tools import ToolWork
from harness_replay.worker.scout import Scout
from tests.simulation.actors import Actors
from tests.simulation.archivists import Archivists
from tests.simulation.dice import Dice
from tests.simulation.model import Violation
from tests.simulation.staff import Staff
from tests.simulation.world import cast_of, simulate

FAULTS = {
    "caches deleted",
    "cancellation",
    "every task cancelled",
    "failed open",
    "failed read",
    "failed sync",
    "failed write",
    "flipped bit",
    "hub loss",
    "killed process",
    "lease taken over mid-turn",
    "lost relay message",
    "power loss: directory change lost",
    "power loss: unsynced bytes dropped",
    "power loss: unsynced bytes partly kept",
    "power loss: unsynced bytes zeroed",
    "short write",
    "worker drained",
}
WORK = {"acknowledged writes", "answers", "durable deliveries", "tokens", "tool starts"}
WORK |= {"prompts", "resumed turns", "retries", "sends", "forks", "redactions", "searches"}


def test_the_promise_holds_under_every_kind_of_fault():
    tally = sum((simulate(seed).dice.tally for seed in range(40)), Counter())
    assert tally.keys() >= FAULTS | WORK


def test_a_seed_repeats_its_run():
    runs = [simulate(seed) for seed in (1, 2, 1)]
    first, other, again = ((run.model.trace, run.dice.tally, run.loop.time()) for run in runs)
    assert first == again != other


def test_the_soak_command_runs_seeds_and_kills():
    done = subprocess.run(
        [sys.executable, "-m", "tests.simulation", "--seeds=3", "--kills=24", "--jobs=2"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 seeds in" in done.stdout
    assert "24 kills in" in done.stdout
    assert len(re.findall(r"4  kills of .* on (files|PostgreSQL)", done.stdout)) >= 6


def replay_before_subscribing(patch):
    async def repair(self):
        opener = self._opener.open_event_replayer(
            self._session_id, hr.StoreReplayRequest(self._repair.position + 1)
        )
        missed = [delivery async for delivery in await opener.open()]
        self._subscription = await self._source.subscribe(self)
        self._due.extend(missed and self._repair.forward(missed))

    def live(self, item):
        """The hub's chain of seqs is a second defence, which would show the gap."""
        unseen = [delivery for delivery in item.deliveries if (delivery.seq or 0) > self.position]
        return unseen and self.forward(unseen)

    patch.setattr(stream.EventStream, "_subscribe_then_replay", repair)
    patch.setattr(Repair, "live", live)


def no_sync_before_the_acknowledgement(patch):
    patch.setattr(disk, "sync", lambda fd: None)


def no_sync_by_a_reader(patch):
    sync = disk.sync
    patch.setattr(disk, "sync", lambda fd: fd in disk._locked_descriptors and sync(fd))


def no_sync_of_directories(patch):
    patch.setattr(disk, "sync_directory", lambda path: None)


def no_rewrite_after_a_failed_sync(patch):
    patch.setattr(JournalFile, "write_again", lambda file, start: disk.sync(file.fd))


def a_skipped_checksum(patch):
    patch.setattr(lines, "are_intact", lambda data, seed: True)


def a_short_write_taken_as_whole(patch):
    def write(appender, data, offset):
        """Reading the bytes back is a second defence, which would show that some are missing."""
        os.pwrite(appender.fd, data, offset)
        disk.sync(appender.fd)

    patch.setattr(Appender, "_write", write)


def every_line_ends_a_batch(patch):
    trailer = lines.trailer
    patch.setattr(lines, "trailer", lambda line_end: (True, trailer(line_end)[1]))


def a_failure_taken_as_the_end(patch):
    async def load(self):
        try:
            await self._advance()
        except hr.ReplayError:
            self._ended = True

    patch.setattr(cursor.Cursor, "_load", load)


def a_cancelled_read_loses_its_item(patch):
    take = cursor.Cursor.__anext__

    async def take_then_wait(self):
        item = await take(self)
        await asyncio.sleep(0)
        return item

    patch.setattr(cursor.Cursor, "__anext__", take_then_wait)


def internal_events_in_the_public_view(patch):
    patch.setattr(views.View, "_shows", lambda view, event: True)


def a_tool_of_unknown_outcome_runs_again(patch):
    earlier = ToolWork._earlier

    async def forget_a_start(work):
        found = await earlier(work)
        return None if isinstance(found, hr.OutcomeUnknownError) else found

    patch.setattr(ToolWork, "_earlier", forget_a_start)


def no_timer_behind_the_relay(patch):
    async def look_nowhere(router):
        pass

    patch.setattr(Router, "_look_around", look_nowhere)


def the_last_prompt_goes_first(patch):
    first = OpenTurns.next_in_queue
    patch.setattr(OpenTurns, "next_in_queue", lambda s: first(s) and [*s.queue.values()][-1])


def a_stored_reply_is_forgotten(patch):
    async def nothing(work):
        return None

    patch.setattr(ModelWork, "_earlier", nothing)


def trouble_in_the_store_fails_a_turn(patch):
    patch.setattr(run, "may_pass", lambda error: False)


def workers_rely_on_notices(patch):
    async def look_nowhere(scout, session_ids):
        pass

    patch.setattr(Scout, "_look_at", look_nowhere)


def no_sync_of_a_forks_blobs(patch):
    sync = disk.sync_directory
    patch.setattr(disk, "sync_directory", lambda path: "/blobs/fork-" in path or sync(path))


def a_fork_goes_past_its_cut(patch):
    patch.setattr(forking, "_last_seq", lambda session_id, snapshot, at_seq: snapshot.tip)


def a_redaction_spares_the_index(patch):
    patch.setattr(index.SqliteIndex, "scrub", lambda self, session_ids: None)


def nobody_finishes_a_killed_redaction(patch):
    patch.setattr(backend, "finish_rewrites", lambda layout, index: None)


def the_index_misses_later_writes(patch):
    is_current = index._is_current

    def is_known(row, version, text):
        return bool(row and row.text_version) or is_current(row, version, text)

    patch.setattr(index, "_is_current", is_known)


ARCHIVE_BUGS = {
    no_sync_of_a_forks_blobs: "blob",
    a_fork_goes_past_its_cut: "is cut at",
    a_redaction_spares_the_index: "index.sqlite holds",
    nobody_finishes_a_killed_redaction: "after its redaction was cut off",
    the_index_misses_later_writes: "a search (finds|misses)|the listing says",
}
WORKER_BUGS = {
    the_last_prompt_goes_first: "out of order",
    a_stored_reply_is_forgotten: "asked for again",
    trouble_in_the_store_fails_a_turn: "was lost to",
    workers_rely_on_notices: "leave a turn undone",
}
BUGS = {
    **ARCHIVE_BUGS,
    **WORKER_BUGS,
    replay_before_subscribing: "silently past|watchers are stuck",
    no_sync_before_the_acknowledgement: "acknowledged before it was synced",
    no_sync_by_a_reader: "seen before it was synced",
    no_sync_of_directories: "before it was synced",
    no_rewrite_after_a_failed_sync: "acknowledged before it was synced",
    a_skipped_checksum: "flipped bit went unnoticed",
    a_short_write_taken_as_whole: "before it was synced",
    every_line_ends_a_batch: "part of a batch",
    a_failure_taken_as_the_end: "flipped bit went unnoticed|silently past",
    a_cancelled_read_loses_its_item: "silently past",
    internal_events_in_the_public_view: "something private",
    a_tool_of_unknown_outcome_runs_again: "started twice",
    no_timer_behind_the_relay: "watchers are stuck|left running",
}
# The least rates of the faults that these bugs need. Seeds with lower ones only take time.
NEEDS = {
    every_line_ends_a_batch: {"short write": 0.5, "failed write": 0.1},
    a_cancelled_read_loses_its_item: {"cancellation": 0.4},
    a_tool_of_unknown_outcome_runs_again: {"cancellation": 0.4},
    workers_rely_on_notices: {"lost relay message": 1},
}


@pytest.mark.parametrize("plant", BUGS, ids=lambda plant: plant.__name__)
def test_a_planted_bug_is_caught(monkeypatch, plant):
    plant(monkeypatch)
    cast = Staff if plant in WORKER_BUGS else Archivists if plant in ARCHIVE_BUGS else Actors
    for seed in range(3000):
        rates, needs = Dice(seed).rates, NEEDS.get(plant, {})
        if cast_of(seed) is not cast or any(rates[fault] < needs[fault] for fault in needs):
            continue
        try:
            simulate(seed)
        except (Violation, hr.HarnessError) as error:
            if re.search(BUGS[plant], str(error)):
                return
    pytest.fail("no seed showed it")
