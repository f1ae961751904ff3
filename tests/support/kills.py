"""SIGKILL a worker before and after each commit of a turn, and inside each call, for any agent.

    def make_agent(inside):  # At the top level of a module.
        async def agent(turn):
            ...  # Each model call and each tool calls `inside("its name")` in its body.
        return agent

    await check_kills(shared_target, tmp_path, make_agent, once={"refund"})

Each kill has a session and a process of its own. Every gate is approved. Set `agent.pauses` on
an agent that leaves its turn at a gate: an answer that came sooner would save it some commits.
"""

import asyncio
import contextlib
import contextvars
import gc
import importlib
import json
import os
import signal
import sys
import traceback
from collections import Counter, defaultdict
from pathlib import Path

import harness_replay as hr
from harness_replay.backends.files.lease import FileLease
from harness_replay.backends.postgres.lease import PostgresLease
from harness_replay.worker.scout import Scout
from tests.support import preloaded

WHOLE = "whole"
TURN = "turn"
_PATIENCE_SECONDS = 400
_ENDS = (hr.TurnDone, hr.TurnFailed, hr.TurnInterrupted)

_session = contextvars.ContextVar("session")


async def check_kills(target, directory, make_agent, *, once, prompt="refund", parallel=1):
    """Asserts that every kill ends like the run with none, and gives that run's transcript.

    `once` names the tools that must not run twice. A kill inside one must be reported as unknown.
    `parallel` is how many calls may run at a time, and so be cut off by one kill.
    """
    ledger = Path(directory, "kills.jsonl")
    factory = f"{make_agent.__module__}:{make_agent.__qualname__}"
    async with (
        asyncio.timeout(_PATIENCE_SECONDS),
        hr.connect(target) as harness,
        _nursery(factory, target, ledger, prompt) as nursery,
    ):
        moments = int(await nursery.stdout.readline())
        sessions = [f"kill-{n}" for n in range(moments)]
        for session_id in sessions:
            await harness.send(session_id, prompt, turn_id=TURN)
        async with hr.connect(target, read_only=True) as onlooker:
            watching = asyncio.gather(*(_watch(onlooker, id_) for id_ in sessions))
            try:
                await nursery.communicate(b"\n")
                assert nursery.returncode == 0
                watched = await watching
            finally:
                watching.cancel()
        whole = await harness.transcript(WHOLE)
        stored = [await harness.transcript(session_id) for session_id in sessions]

    calls, deaths = defaultdict(Counter), {}
    for session_id, kind, name in map(json.loads, ledger.read_text().splitlines()):
        if kind == "call":
            calls[session_id][name] += 1
        else:
            deaths[session_id] = name
    assert whole.turns[0].status == "done"
    assert calls[WHOLE].keys() >= set(once)
    # Calls that run side by side may share a commit, which leaves a run with fewer moments.
    assert len(deaths) == moments or (parallel > 1 and len(deaths) > moments // 2)
    unknown = 0
    for session_id, transcript, seen in zip(sessions, stored, watched, strict=True):
        place = f"{session_id}, killed {deaths.get(session_id)}"
        made, outcome = calls[session_id], _outcome(transcript)
        assert _outcome(seen) == outcome, place
        assert not any(turn.draft for turn in seen.turns), place
        assert all(made[name] <= calls[WHOLE][name] for name in once), place
        lost = [c.name for t in transcript.turns for c in t.tool_calls if c.state == "unknown"]
        if deaths.get(session_id, "").removeprefix("inside ") in once or lost:
            assert lost, place
            assert set(lost) <= set(once), place
            unknown += 1
            continue
        assert outcome == _outcome(whole), f"{place}:\n{outcome}\nis not\n{_outcome(whole)}"
        assert not calls[WHOLE] - made, place
        assert (made - calls[WHOLE]).total() <= parallel, f"{place}: {made}"
    # After the commit of its start, in its body, and before the commit of its result.
    assert parallel > 1 or unknown == 3 * sum(calls[WHOLE][name] for name in once)
    return whole


def _outcome(transcript):
    return [
        (
            turn.status,
            turn.output,
            transcript.messages(turn.loop_id),
            [(call.name, call.state) for call in turn.tool_calls],
        )
        for turn in transcript.turns
    ]


async def _watch(harness, session_id):
    transcript = hr.Transcript()
    async with harness.watch(session_id) as stream:
        async for delivery in stream:
            transcript.apply(delivery)
            if isinstance(delivery.event, _ENDS) and delivery.event.turn_id == TURN:
                break
    return transcript


@contextlib.asynccontextmanager
async def _nursery(*arguments):
    process = await asyncio.create_subprocess_exec(
        *(*preloaded.python(), "-m", __name__, *map(str, arguments)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        cwd=Path(__file__).parents[2],
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


class _Moments:
    """Counts the moments at which a process could die, and kills it at one."""

    def __init__(self, ledger):
        self._ledger = ledger
        self.passed = 0
        self.fatal = None

    def reach(self, name):
        if self.passed == self.fatal:
            self._note(f"kill-{self.fatal}", "death", name)
            os.kill(os.getpid(), signal.SIGKILL)
        self.passed += 1

    def inside(self, name):
        self._note(_session.get(), "call", name)
        self.reach(f"inside {name}")

    def around(self, append):
        async def appending(lease, entries):
            what = [json.loads(entry.body).get("type", entry.kind) for entry in entries]
            self.reach(f"before {what}")
            await append(lease, entries)
            self.reach(f"after {what}")

        return appending

    def _note(self, *fields):
        with open(self._ledger, "a") as file:
            file.write(json.dumps(fields) + "\n")


async def _work(target, agent, sessions):
    async def run(turn):
        _session.set(turn.session_id)
        await agent(turn)

    async def approve(session_id):
        while (status := (await harness.wait(session_id, TURN)).status) in ("running", "paused"):
            if status == "running" and getattr(agent, "pauses", False):
                await asyncio.sleep(0.01)  # `wait` is over as soon as the gate is open.
                continue
            for gate in await harness.open_gates(session_id):
                await harness.answer(session_id, gate.id, "approve")

    async with (
        hr.connect(target, limits=hr.Limits(lease_seconds=3)) as harness,
        hr.Worker(harness, run, takes=lambda turn: turn.session_id in sessions, poll_seconds=0.2),
    ):
        await asyncio.gather(*map(approve, sessions))


def _overlook_all_but(session_id):
    """A victim would otherwise read every other victim's session, only to pass it by."""
    look_at = Scout._look_at
    Scout._look_at = lambda scout, ids: look_at(scout, {session_id}.intersection(ids))


def _in_a_child(work, *arguments):
    """Forked, so that nothing is imported anew."""
    if not (pid := os.fork()):
        try:
            work(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) in (0, -signal.SIGKILL)


def _main(factory, target, ledger, prompt):
    module, _, name = factory.partition(":")
    make_agent, moments = getattr(importlib.import_module(module), name), _Moments(ledger)

    def work(agent, sessions, fatal=None):
        moments.passed, moments.fatal = 0, fatal
        if fatal is not None:
            _overlook_all_but(*sessions)
        asyncio.run(_work(target, agent, sessions))

    async def send():
        async with hr.connect(target) as harness:
            await harness.send(WHOLE, prompt, turn_id=TURN)

    asyncio.run(send())
    for lease in (FileLease, PostgresLease):
        lease.append = moments.around(lease.append)
    work(make_agent(moments.inside), [WHOLE])
    sessions = [f"kill-{n}" for n in range(moments.passed)]
    print(len(sessions), flush=True)
    sys.stdin.readline()
    unused = make_agent(moments.inside)
    gc.freeze()
    for n, session_id in enumerate(sessions):
        _in_a_child(work, unused, [session_id], n)
    _in_a_child(work, unused, sessions)


if __name__ == "__main__":
    _main(*sys.argv[1:])
