"""What a chat shows live is what it shows after a reload, on the npm clients of both protocols."""

import asyncio
import base64
import json
import os
import random
from datetime import timedelta

import pytest

import harness_replay as hr
from harness_replay.web import create_app, run_in_browser
from tests.support.events import Note
from tests.web.agents import calling
from tests.web.server import anyone
from tests.web.support import answer, eventually

SEEDS = int(os.environ.get("CHAT_SEEDS", "4"))
PHOTO = {
    "type": "file",
    "mediaType": "image/png",
    "url": "data:image/png;base64," + base64.b64encode(bytes(1000)).decode(),
}
BIG_ID = 1400000000000000123


class Script:
    """An agent that does what the words of its prompt say, and that can run again from the top."""

    # After these, a client of the AI SDK holds what no chunk can take back.
    WITHDRAWING = ("rewrite", "retract", "unstored")
    MOVES = (
        *("say", "say", "think", "model", "tool", "gate", "gate", "gates", "question", "browser"),
        *("broken", "picture", "cite", "note", "delegate", "late", "fail"),
    )

    def __init__(self, harness, turn):
        self.harness, self.turn = harness, turn

    async def run(self):
        for number, word in enumerate(self.turn.prompt.split()):
            await getattr(self, word)(f"{word}{number}")

    async def stream(self, text, channel="text"):
        for start in range(0, len(text), 4):
            self.turn.delta(text[start : start + 4], channel=channel)
            await asyncio.sleep(0.002)

    async def say(self, key, *calls):
        await self.stream(f"Step {key}.")
        await self.turn.step(calling(f"Step {key}.", *calls), key=key)

    async def think(self, key):
        await self.stream("Let me see.", "thinking")
        await self.stream("Seen.")
        await self.turn.step(key=key)

    async def model(self, key):
        async def reply(request):
            await self.stream("A model's")
            return hr.Message.assistant("A model's words.")

        await self.turn.model(key, reply, {})

    async def result(self, key, text, call_id="call_0", **more):
        await self.turn.step(hr.Message.tool_result(call_id, text, **more), key=f"{key} result")

    async def tool(self, key):
        await self.say(key, hr.ToolCallBlock("call_0", "look_up", {"id": BIG_ID}))
        await self.turn.once(key, asyncio.sleep, 0.01, tool_call_id="call_0")
        await self.result(key, json.dumps({"id": BIG_ID}))

    async def error(self, key):
        await self.say(key, hr.ToolCallBlock("call_0", "look_up"))
        await asyncio.sleep(0.2)  # So that the result comes in the stream, not before it.
        await self.result(key, "No such order.", is_error=True)

    async def late(self, key):
        await self.turn.once(key, asyncio.sleep, 0.03, tool_call_id=key)
        await self.turn.step(calling("", hr.ToolCallBlock(key, "late", {"a": 1.0})), key=key)
        await asyncio.sleep(0.03)
        await self.result(key, "No.", key, is_error=True)

    async def gate(self, key, deadline=None):
        arguments = {"id": BIG_ID, "amount": 40}
        await self.say(key, hr.ToolCallBlock("call_0", "refund", arguments))
        asked = {"arguments": arguments, "editable": ["id", "amount"], "deadline": deadline}
        given = await self.turn.ask(key, "Refund?", tool_call_id="call_0", **asked)
        if given.approved:
            await self.turn.once(key, asyncio.sleep, 0.01, tool_call_id="call_0")
        await self.result(key, repr(given.arguments) if given.approved else "Denied.")

    async def expiring(self, key):
        await self.gate(key, timedelta(seconds=1.5))

    async def gates(self, key):
        await self.say(key, *(hr.ToolCallBlock(name, "pay") for name in "ab"))
        for name in "ab":
            await self.turn.open_gate(key + name, "Pay?", tool_call_id=name)
        for name in "ab":
            if (await self.turn.ask(key + name, "Pay?", tool_call_id=name)).approved:
                await self.result(key + name, "Paid.", name)

    async def question(self, key):
        given = await self.turn.ask(key, "Your name?", actions=["answer"])
        await self.turn.step(f"Hello, {given.text}.", key=key)

    async def browser(self, key, fails=False):
        await self.say(key, hr.ToolCallBlock("call_0", "locate", {"fails": fails}))
        try:
            found = await run_in_browser(
                self.turn, key, "locate", {"fails": fails}, tool_call_id="call_0"
            )
        except hr.ToolFailedError as error:
            await self.result(key, str(error), is_error=True)
        else:
            await self.result(key, json.dumps(found))
            await self.turn.step(f"You are in {found['city']}.", key=f"{key} said")

    async def broken(self, key):
        await self.browser(key, fails=True)

    async def picture(self, key):
        await self.turn.step(calling("", hr.MediaBlock("image/png", data=bytes(999))), key=key)

    async def cite(self, key):
        text = hr.TextBlock("It is so.", (hr.Citation(f"https://example.com/{key}", "So"),))
        data = (hr.DataPart("score", {"at": key}, "score"),)
        await self.turn.step(hr.Message("assistant", [text], {"by": {key: 1}}, data), key=key)

    async def note(self, key):
        await self.turn.step([], key=key, events=[Note(text=key)])

    async def delegate(self, key):
        async with self.turn.subagent(key, "Find it.", name="researcher") as sub:
            await sub.step("Found it.", key="found")

    async def fail(self, key):
        if (await self.harness.transcript(self.turn.session_id)).turns[-1].retry_of is None:
            await self.stream("So far")
            raise RuntimeError

    async def rewrite(self, key):
        await self.stream("A first draft", "thinking")
        await self.stream("A draft that goes")
        await asyncio.sleep(0.05)
        await self.turn.step("Other words.", key=key)

    async def retract(self, key):
        wrong = hr.StepDone(messages=[calling("Wrong.")])
        await self.turn.publish(wrong)
        await asyncio.sleep(0.05)
        await self.turn.publish(hr.MessagesRetracted(event_ids=[wrong.event_id]))

    async def unstored(self, key):
        await self.stream("Before. ")
        await self.turn.ask(key, "Go on?")
        await self.stream("After.")
        await self.turn.step(key=key)


@pytest.fixture
async def client(serve, memory):
    return await serve(memory, agent=lambda turn: Script(memory, turn).run())


async def act(rng, page, client, moves):
    """One thing that a user may do now, in this tab or in another."""
    prompt = " ".join(rng.choices(moves, k=rng.randint(1, 4)))
    prompts = [message["id"] for message in page.messages if message["role"] == "user"]
    roll, gates = rng.random(), page.open_gates
    if gates and roll < 0.85:
        if roll < 0.2:
            gate_id, gate = next(iter(gates.items()))
            await answer(client, gate_id, gate["actions"][-1], page.chat_id, text="Elsewhere.")
        edits = {"arguments": {"amount": 25}} if next(iter(gates.values()))["editable"] else {}
        yes = {"approved": True, "text": "Ada", **rng.choice([{}, edits])}
        await page.answer(**rng.choice([yes, yes, {"approved": False, "text": "No."}]))
        return "answer elsewhere" if roll < 0.2 else "answer"
    if gates:
        await client.post(f"/sessions/{page.chat_id}/interrupt", json={})
        await page.do("rejoin")
        return "stop"
    if prompts and roll < 0.15:
        await page.do("regenerate")
    elif prompts and roll < 0.3:
        await page.do("edit", rng.choice(prompts), prompt)
    else:
        await page.do("send", prompt, *([[PHOTO]] if roll > 0.8 else []))
    return "send"


@pytest.mark.parametrize("withdraws", [False, True])
async def test_random_conversations(pages, client, withdraws):
    moves = Script.MOVES + Script.WITHDRAWING * 2 * withdraws

    async def converse(seed):
        rng, page = random.Random(seed), await pages.open(client, f"chat-{seed}")
        for _ in range(6):
            mended, did = page.mended, await act(rng, page, client, moves)
            assert page.error is None or "TurnFailed" in page.error, seed
            await page.check_reload()
            if not withdraws and (did == "send" or (did == "answer" and pages.protocol == "ai7")):
                assert page.mended == mended, (seed, page.unmended)

    for seed in range(SEEDS // 2):
        await converse(2 * seed + withdraws)


async def test_every_move_that_asks_nothing_streams_as_it_is_stored(pages, client):
    page = await pages.open(client)
    await page.do("send", "say think model tool picture cite note delegate late say error")
    assert page.mended == 0
    await page.check_reload()


async def test_a_denial_keeps_its_reason(pages, client):
    page = await pages.open(client)
    await page.do("send", "gates")
    await page.answer(approved=False, text="Too much.")
    assert [gate["answer"]["text"] for gate in page.turn["gates"].values()] == ["Too much."] * 2
    assert page.mended == 0
    await page.check_reload()


async def test_a_tab_that_is_behind_cannot_drop_what_another_did(pages, client, memory):
    one = await pages.open(client)
    await one.do("send", "say")
    behind = [await one.reloaded() for _ in range(3)]
    await one.do("send", "gate")
    await one.answer(approved=True)
    kept = (await memory.transcript("chat")).messages()
    await behind[0].do("regenerate")
    await behind[1].do("edit", one.messages[0]["id"], "think")
    assert all("ChatChanged" in page.error for page in behind[:2])
    assert (await memory.transcript("chat")).messages() == kept
    await behind[2].do("send", "model")
    assert behind[2].texts == [
        "say",
        "Step say0.",
        "gate",
        "Step gate0.",
        "model",
        "A model's words.",
    ]


async def test_an_approver_sees_every_digit_and_edits_with_a_reason(pages, client, memory):
    page = await pages.open(client)
    await page.do("send", "gate")
    (gate,) = page.open_gates.values()
    assert gate["arguments"] == {"id": str(BIG_ID), "amount": 40}
    assert str(BIG_ID)[:-3] + "000" not in json.dumps(page.messages)
    await page.answer(approved=True, text="Half.", arguments={"id": str(BIG_ID + 1), "amount": 20})
    (call,) = (await memory.transcript("chat")).turns[0].tool_calls
    assert (call.answer.arguments, call.answer.text) == ({"id": BIG_ID + 1, "amount": 20}, "Half.")
    await page.check_reload()


@pytest.mark.parametrize("status", ["expired", "interrupted", "denied"])
async def test_an_approval_that_comes_too_late_says_what_came_first(pages, client, memory, status):
    page = await pages.open(client)
    await page.do("send", "expiring" if status == "expired" else "gate")
    (gate_id,) = page.open_gates
    if status == "interrupted":
        await memory.interrupt("chat")
    elif status == "denied":
        await memory.answer("chat", gate_id, "deny", by="ops")

    async def closed():
        return not (await memory.transcript("chat")).open_gates

    await eventually(closed)
    await page.answer(approved=True)
    assert page.turn["gates"][gate_id]["status"] == status
    live = json.dumps(getattr(page, "unmended", None) or page.messages)
    assert '"approved": true' not in live
    assert status == "denied" or f"nobody approved the call ({status})" in live
    await page.check_reload()


async def test_a_question_that_is_denied_stays_usable(pages, client):
    page = await pages.open(client)
    await page.do("send", "question")
    await page.answer(approved=False)
    assert (page.error, page.refusals, page.mended) == (None, ["InvalidAnswerError"], 0)
    await page.answer(approved=True, text="Ada")
    assert page.texts[-1] == "Hello, Ada."


async def test_a_tool_in_the_browser_outlives_its_page_and_server(pages, host, memory, client):
    first = create_app(memory, authorize=anyone, agent=lambda turn: Script(memory, turn).run())
    gone = await pages.open(await host(first))
    await gone.do("ignoreTools")
    await gone.do("send", "browser broken")
    assert gone.turn["status"] == "waiting"
    await first.aclose()
    page = await pages.open(client)
    await page.do("load")
    assert (page.ran, page.turn["status"]) == (["locate", "locate"], "done")
    assert "You are in Oslo." in page.texts
    calls = (await memory.transcript("chat")).turns[0].tool_calls
    assert [call.state for call in calls] == ["done", "failed"]
    assert "No signal." in calls[1].result.text
    await page.check_reload()
    await page.do("rejoin")
    assert len(page.ran) == 2


async def test_a_retry_goes_on_in_the_reply_that_failed(pages, client):
    page = await pages.open(client)
    await page.do("send", "tool fail say")
    assert (page.turn["status"], page.turn["error"]) == ("failed", "RuntimeError")
    await page.check_reload()
    await client.post("/sessions/chat/retry", json={"turn_id": page.turn["id"]})
    await page.do("rejoin")
    assert page.error is None
    assert (page.texts[1:], page.turn["status"]) == (["Step tool0.", "Step say2."], "done")
    await page.check_reload()
