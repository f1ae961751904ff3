"""What child processes run. Each takes its end of the pipe first."""

import asyncio
import contextlib
import os
import random
import signal
import socket

import msgspec

import harness_replay as hr
from harness_replay.backends.files.lease import FileLease
from harness_replay.backends.files.relay import SocketRelay
from harness_replay.backends.postgres.lease import PostgresLease
from tests.support.events import EVENTS, Note, Ping

SESSION = "chat"
CARD = {"card": "4111"}
# On PostgreSQL. The first must outlast a stall of a busy machine while others wait to take over.
LEASE_SECONDS = 3.0
UNCONTESTED_LEASE_SECONDS = 0.4


def connect(target, lease_seconds=LEASE_SECONDS, **options):
    limits = hr.Limits(lease_seconds=lease_seconds, poll_seconds=0.1)
    return hr.connect(target, events=EVENTS, limits=limits, **options)


async def no_lease_is_held(harness):
    """On PostgreSQL a dead writer holds its lease until that runs out."""
    ids = [info.id for info in await harness.sessions()]
    while any(head.held for head in (await harness._journals.reader.heads(ids)).values()):
        await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def _connect_with_a_dead_relay(target):
    def refuse(relay):
        raise OSError("no sockets here")

    SocketRelay._bind_and_list = refuse
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"postgresql://postgres@127.0.0.1:{deaf.getsockname()[1]}/postgres"
        options = {"listen_url": url} if target.startswith("postgresql:") else {}
        async with connect(target, **options) as harness:
            yield harness


async def refund_flow(turn, ledger, in_tool=lambda: None):
    """A turn with an approval, as an application would write it. It is the same on a resume."""

    async def refund(order):
        with ledger.open("a") as file:
            file.write(f"{turn.id}\n")
        in_tool()
        await asyncio.sleep(0.001)
        return {"refunded": order}

    turn.delta("Let me check.")
    await turn.step(key="intro")
    answer = await turn.ask("refund", "Refund $40?", private=CARD)
    if answer.action == "approve":
        assert await turn.once("refund", refund, 7) == {"refunded": 7}
    await turn.step("Done.", key="outro")


async def _approve_everything(session):
    async with session.subscribe() as events:
        for gate in session.open_gates:
            await session.answer(gate.id, "approve")
        async for event, _ in events:
            if isinstance(event, hr.GateOpened):
                await session.answer(event.gate.id, "approve")


async def die_at(link, target, ledger, last_stage):
    """Run the refund, telling each stage, and take SIGKILL at the given one."""

    def reach(stage):
        link.tell(stage)
        if stage == last_stage:
            os.kill(os.getpid(), signal.SIGKILL)

    def staged(append):
        async def append_in_stages(lease, entries):
            body = msgspec.json.decode(entries[-1].body)
            name = body.get("type", "fence")
            name = f"{name} {body['key']}" if name == "StepDone" else name
            reach(f"before {name}")
            await append(lease, entries)
            reach(f"after {name}")

        return append_in_stages

    for lease in (FileLease, PostgresLease):
        lease.append = staged(lease.append)
    async with (
        connect(target, UNCONTESTED_LEASE_SECONDS) as harness,
        harness.session(SESSION) as session,
    ):
        approver = asyncio.create_task(_approve_everything(session))
        async with session.turn("Refund order 7") as turn:
            await refund_flow(turn, ledger, lambda: reach("inside the tool"))
    await approver


async def work_until_killed(link, target, ledger, seed):
    """Publish from several tasks and run refunds, telling each acknowledged batch."""
    rng = random.Random(seed)

    async def publish(session):
        while True:
            size, text = rng.choice((1, 1, 3, 8)), "x" * rng.choice((5, 5, 5, 3000, 150_000))
            if rng.random() < 0.02:
                size, text = 1, "x" * 600_000  # A blob.
            batch = [Note(text=text, data=[place, size]) for place in range(size)]
            last_seq = await session.publish(*batch)
            link.tell(dict(enumerate((note.event_id for note in batch), last_seq - size + 1)))

    async with (
        connect(target, UNCONTESTED_LEASE_SECONDS) as harness,
        harness.session(SESSION, wait=60) as session,
        asyncio.TaskGroup() as tasks,
    ):
        paused = any(t.status == "paused" for t in (await session.transcript()).turns)
        tasks.create_task(_approve_everything(session))
        for _ in range(3):
            tasks.create_task(publish(session))
        while True:
            with contextlib.suppress(hr.OutcomeUnknownError):
                async with session.resume() if paused else session.turn("Refund it") as turn:
                    await refund_flow(turn, ledger)
            paused = False


async def refund(link, target, ledger, *, dead_relay=False, flood=False, notes=0):
    """When told to, publish notes and run the refund. Tells how the turn ended."""

    async def emit_for_ever(session):
        while True:
            for _ in range(8):
                session.emit(Ping(text="x" * 7000))
            await asyncio.sleep(0)

    connecting = _connect_with_a_dead_relay if dead_relay else connect
    async with connecting(target) as harness, harness.session(SESSION) as session:
        link.tell("holding")
        await link.hear()
        flooding = asyncio.create_task(emit_for_ever(session) if flood else asyncio.sleep(0))
        for number in range(notes):
            await session.publish(Note(text=str(number)))
            for _ in range(50 * flood):
                session.emit(Ping(text="x" * 7000))
        try:
            async with session.turn("Refund order 7") as turn:
                await refund_flow(turn, ledger)
            link.tell("done")
        except hr.TurnInterruptedError:
            link.tell("interrupted")
        flooding.cancel()


async def approve(link, target, ledger, name, action):
    """When given a gate, answer it, and then resume whatever is ready, as each worker would."""
    async with connect(target) as harness:
        link.tell("ready")
        gate_id = await link.hear()
        try:
            resolved = await harness.answer(SESSION, gate_id, action, by=name)
            link.tell((True, resolved.by, resolved.action))
        except hr.GateNotOpenError as error:
            link.tell((False, error.by, error.action))
        with contextlib.suppress(hr.NothingToResumeError):
            async with harness.session(SESSION, wait=60) as session, session.resume() as turn:
                await refund_flow(turn, ledger)


async def watch_to_the_end(link, target):
    """Tells the seqs of the durable events up to the end of a turn."""
    async with connect(target, read_only=True) as harness, harness.watch(SESSION) as stream:
        link.tell("watching")
        seqs = []
        async for event, seq in stream:
            seqs += [seq] if seq else []
            if isinstance(event, hr.TurnDone):
                return link.tell(seqs)
    return None


async def obey(link, target, session_id=SESSION, lease_seconds=LEASE_SECONDS):
    """Hold a session, and do as told: see `order`."""
    async with (
        connect(target, lease_seconds) as harness,
        harness.session(session_id, wait=60) as session,
        contextlib.AsyncExitStack() as blocks,
    ):
        while True:
            result = None
            try:
                match await link.hear():
                    case ["publish", text]:
                        result = await session.publish(Note(text=text))
                    case ["turn"]:
                        turn = await blocks.enter_async_context(session.turn("Hello"))
                    case ["resume"]:
                        turn = await blocks.enter_async_context(session.resume())
                        result = {key: gate.id for key, gate in turn.gates.items()}
                    case ["delta", text]:
                        turn.delta(text)
                    case ["gate", key]:
                        result = (await turn.open_gate(key, f"{key}?", private=CARD)).id
                    case ["leave"]:
                        await blocks.aclose()
                    case ["fork", seconds]:
                        result = _fork(seconds)
                    case ["close"]:
                        break
            except hr.HarnessError as error:
                result = type(error)
            link.tell(result)
    link.tell()


def _fork(seconds):
    """Gives the pid of a child that lives this long. One that ends at once is waited for."""
    started, tell_started = os.pipe()
    if not (pid := os.fork()):
        os.write(tell_started, b".")
        signal.alarm(seconds)
        if seconds:
            signal.pause()
        os._exit(0)
    os.read(started, 1)
    if not seconds:
        os.waitpid(pid, 0)
    return pid


async def order(child, *command):
    """Have a child that runs `obey` do one thing. Gives its result, or its error's class."""
    child.tell(command)
    return await child.hear()
