"""A harness that a process connected before it forked, as with `gunicorn --preload`."""

import asyncio
import os
import signal

import harness_replay as hr
from tests.support.events import EVENTS, Note, history, take, texts


async def outcome(work):
    try:
        await work()
    except hr.StoreClosedError as error:
        return "refused" if "forked" in str(error) else repr(error)
    return "done"


async def fork_and_use(link, target):
    async with (
        hr.connect(target, events=EVENTS) as harness,
        harness.session("chat") as session,
        harness.watch("chat") as stream,
    ):
        await session.publish(Note(text="before"))
        await take(stream, 1)
        uses = {
            "list": harness.sessions,
            "open": lambda: harness.session("other"),
            "read": lambda: history(harness),
        }
        if target != "memory:":
            uses |= {
                "watch": lambda: take(harness.watch("chat"), 1),
                "publish": lambda: session.publish(Note(text="child")),
                "answer": lambda: harness.answer("chat", "gate", "approve"),
                "close session": session.aclose,
                "close harness": harness.aclose,
            }

        async def use():
            link.tell({name: await outcome(work) for name, work in uses.items()})

        if not (pid := os.fork()):
            try:
                signal.alarm(30)
                asyncio.run(use())
            finally:
                os._exit(0)
        await asyncio.to_thread(os.waitpid, pid, 0)
        await session.publish(Note(text="after"))
        link.tell(texts(await history(harness)))


async def test_a_child_is_refused_and_its_parent_goes_on(shared_target, spawn):
    outcomes, written = await spawn(fork_and_use, shared_target).hear_the_rest()
    refused = dict.fromkeys(("list", "open", "read", "watch", "publish", "answer"), "refused")
    assert outcomes == refused | {"close session": "done", "close harness": "done"}
    assert written == ["before", "after"]


async def test_a_child_can_use_its_copy_of_a_memory_store(spawn):
    outcomes, _ = await spawn(fork_and_use, "memory:").hear_the_rest()
    assert set(outcomes.values()) == {"done"}
