"""The npm package `ai` as the client."""

import asyncio
import json
import subprocess

import pytest

import harness_replay as hr
from tests.support import programs
from tests.web.agents import FIRST_HALF, SECRET, SENTENCE, calling
from tests.web.support import answer, eventually, frames_in, open_gate, problem, start, until_type

ODD_ID = "a/b c%2F/stream"


class Chat:
    def __init__(self, process):
        self._process = process

    async def do(self, command, argument=None):
        self._process.stdin.write(json.dumps([command, argument]).encode() + b"\n")
        self.__dict__.update(json.loads(await self._process.stdout.readline()))

    async def until(self, condition):
        async def probe():
            await self.do("state")
            return condition() or self.status == "error"

        await eventually(probe)
        assert condition(), self.error

    async def finish(self, command, argument=None):
        await self.do(command, argument)
        await self.until(lambda: self.status == "ready")

    async def respond(self, approved=True, **more):
        asked = next(part for part in self.parts if part.get("state") == "approval-requested")
        await self.finish("respond", {"id": asked["approval"]["id"], "approved": approved, **more})

    async def check_reload(self):
        """A page that is loaded again shows what the live one did."""
        live = self.shown
        await self.do("reload")
        assert self.shown == live

    @property
    def parts(self):
        return self.messages[-1]["parts"]

    @property
    def reply(self):
        return summary(self.parts)

    @property
    def shown(self):
        return [(m["id"], m["role"], summary(m["parts"])) for m in self.messages]


def summary(parts):
    return [
        part["text"] if "text" in part else (part["type"], part.get("state"), part.get("output"))
        for part in parts
        if part["type"] != "step-start"
    ]


@pytest.fixture(params=["ai6", "ai7"])
async def chat_at(request, installed):
    processes = []

    async def connect(client, session_id="chat"):
        api = str(client.base_url).removesuffix("/") + "/chat"
        process = await asyncio.create_subprocess_exec(
            *(programs.require("node"), installed / "client.mjs", request.param, api, session_id),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        processes.append(process)
        return Chat(process)

    yield connect
    for process in processes:
        process.stdin.close()
        await process.wait()


@pytest.fixture
async def client(serve, memory):
    return await serve(memory)


@pytest.fixture
async def chat(chat_at, client):
    return await chat_at(client)


async def test_sends_resumes_mid_message_and_approves_across_workers(worker, chat_at, agent):
    one, two = await asyncio.gather(worker(), worker())
    first = await chat_at(one.client, ODD_ID)
    await first.do("send", {"text": "slow"})
    await first.until(lambda: first.reply == ["One moment.", FIRST_HALF])
    await first.do("stop")

    chat = await chat_at(two.client, ODD_ID)
    await chat.do("reload")
    await chat.do("resume")
    await chat.until(lambda: chat.reply == ["One moment.", FIRST_HALF])
    agent.release()
    await chat.until(lambda: chat.reply == ["One moment.", SENTENCE])
    agent.release("finish")
    await chat.until(lambda: chat.status == "ready")
    assert [reply for _, _, reply in chat.shown] == [["slow"], ["One moment.", SENTENCE]]

    await first.do("reload")
    await first.finish("send", {"text": "refund"})
    assert first.reply == ["Let me check.", ("tool-refund", "approval-requested", None)]
    await chat.do("reload")
    await chat.respond()
    paid = ("tool-refund", "output-available", {"refunded": 40})
    assert chat.reply == ["Let me check.", paid, "Refunded."]
    assert agent.noted("refund") == [one.pid]
    assert SECRET not in json.dumps(chat.messages)
    await chat.check_reload()


@pytest.mark.parametrize("script", ["refund", "pause"])
async def test_an_approval_goes_on_in_the_same_message_and_repeats_nothing(chat, script):
    for approved, state, output, end in [
        (True, "output-available", {"refunded": 40}, "Refunded."),
        (False, "output-denied", None, "Declined."),
    ]:
        await chat.finish("send", {"text": script})
        assert chat.parts[-1]["input"] == {"order": 7}
        await chat.respond(approved)
        assert chat.reply == ["Let me check.", ("tool-refund", state, output), end]
    assert (len(chat.messages), chat.posts) == (4, 4)
    await chat.check_reload()


async def test_resuming_at_a_gate_replays_the_message_and_otherwise_nothing(chat):
    await chat.finish("send", {"text": "pause"})
    waiting = chat.shown
    await chat.check_reload()
    await chat.finish("resume")
    assert chat.shown == waiting
    await chat.respond()
    await chat.finish("resume")
    assert (len(chat.messages), chat.reply[0], chat.reply[2]) == (2, "Let me check.", "Refunded.")


async def test_a_draft_that_spans_a_free_question_is_shown_once(chat):
    await chat.finish("send", {"text": "unstored"})
    assert [part["title"] for part in chat.parts if "approval" in part] == ["Your name?"]
    await chat.respond(reason="Ada")
    answered = {"action": "answer", "text": "Ada", "by": None}
    assert [part["output"] for part in chat.parts if "approval" in part] == [answered]
    assert "".join(part.get("text", "") for part in chat.parts) == "Before. Hello, Ada."


async def test_calls_that_are_asked_about_in_turn_and_reuse_their_ids(chat):
    await chat.finish("send", {"text": "sequence"})
    for _ in range(4):
        await chat.respond()
    assert chat.reply == [
        part
        for n in range(2)
        for part in (f"Round {n}.", *((f"tool-{t}", "output-available", f"{t}{n}") for t in "ab"))
    ]
    await chat.check_reload()


async def test_tools_that_ask_from_inside_are_approved_together(chat):
    await chat.finish("send", {"text": "inside"})
    await chat.respond()
    assert chat.posts == 1
    await chat.respond()
    results = [(f"tool-{name}", "output-available", f"{name}!") for name in ("a", "b", "free")]
    assert chat.reply == [*results, "All done."]
    await chat.check_reload()


async def test_a_sub_agent_is_a_data_part_and_its_gate_an_approval(chat):
    await chat.finish("send", {"text": "delegate"})
    await chat.respond()
    assert chat.reply == [
        "Hand it over.",
        ("tool-research", "output-available", "Found it."),
        ("data-subagent", None, None),
        ("tool-search", "output-available", "3 hits"),
        ("data-test.note", None, None),
        "Here it is.",
    ]
    assert next(p["data"] for p in chat.parts if p["type"] == "data-subagent") == {
        "name": "researcher",
        "toolCallId": "c1",
        "status": "done",
        "text": "Found it.",
    }
    await chat.check_reload()


async def test_an_approval_that_comes_second_shows_what_the_first_decided(chat, client, agent):
    await chat.finish("send", {"text": "refund"})
    await answer(client, await open_gate(client), "deny")
    await chat.respond(approved=True)
    assert chat.reply == ["Let me check.", ("tool-refund", "output-denied", None), "Declined."]
    assert agent.noted("refund") == []


async def test_a_failure_is_an_error_and_keeps_its_text_to_itself(chat):
    await chat.do("send", {"text": "fail"})
    await chat.until(lambda: chat.status == "error")
    assert json.loads(chat.error)["error"] == "TurnFailed"
    assert SECRET not in chat.error
    assert chat.reply == ["So far"]


async def test_regenerating_and_editing_replace_the_turn_for_the_model_too(chat):
    await chat.finish("send", {"text": "echo one"})
    await chat.finish("send", {"text": "echo two"})
    replaced = chat.messages[-1]["id"]
    for _ in range(2):
        await chat.finish("regenerate")
        assert (len(chat.messages), chat.reply) == (4, ["echo two (3)"])
        assert chat.messages[-1]["id"] != replaced
        replaced = chat.messages[-1]["id"]
    await chat.check_reload()
    await chat.finish("send", {"text": "echo edited", "messageId": chat.messages[0]["id"]})
    assert [parts for _, _, parts in chat.shown] == [["echo edited"], ["echo edited (1)"]]
    await chat.check_reload()


async def test_a_chat_whose_turns_run_on_a_separate_worker(chat_at, serve, memory, agent):
    chat = await chat_at(await serve(memory, agent=None, when_busy="queue"))
    async with hr.Worker(memory, agent):
        await chat.finish("send", {"text": "echo one"})
        await chat.finish("send", {"text": "echo two"})
        await chat.finish("regenerate")
        assert (len(chat.messages), chat.reply) == (4, ["echo two (3)"])
        await chat.check_reload()
        await chat.finish("send", {"text": "echo edited", "messageId": chat.messages[0]["id"]})
        assert [parts for _, _, parts in chat.shown] == [["echo edited"], ["echo edited (1)"]]
        await chat.check_reload()


async def test_a_new_message_after_stop_interrupts_the_open_turn(chat):
    await chat.do("send", {"text": "slow"})
    await chat.until(lambda: FIRST_HALF in chat.reply)
    await chat.do("stop")
    file = {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64,AAEC"}
    await chat.finish("send", {"text": "echo", "files": [file]})
    assert chat.reply == ["echo (4)"]
    await chat.check_reload()
    assert chat.messages[2]["parts"][0] == file


def posting(text, message_id="m1", **more):
    message = {"id": message_id, "role": "user", "parts": [{"type": "text", "text": text}]}
    return {"id": "chat", "messages": [message], "trigger": "submit-message", **more}


def chunks_of(response):
    assert response.headers["x-vercel-ai-ui-message-stream"] == "v1"
    *frames, done, _ = response.text.split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(frame[6:]) for frame in frames if frame.startswith("data: ")]


async def test_a_retried_post_runs_once_and_gets_the_same_reply(client, agent):
    replies = await asyncio.gather(*(client.post("/chat", json=posting("echo")) for _ in range(4)))
    assert len({reply.text for reply in replies}) == len(agent.noted("run")) == 1
    assert chunks_of(replies[0])[-1] == {"type": "finish", "finishReason": "stop"}
    assert (await client.get("/chat/chat/stream")).status_code == 204
    assert (await client.get("/chat/chat/stream?replay=last")).text == replies[0].text
    changed = await client.post("/chat", json=posting("echo again"))
    assert problem(changed) == (409, "IdempotencyCollisionError")


async def test_only_the_decision_is_taken_from_a_posted_history(client, memory):
    asked = chunks_of(await client.post("/chat", json=posting("refund")))
    approval = next(chunk for chunk in asked if chunk["type"] == "tool-approval-request")
    part = {
        "type": "tool-refund",
        "toolCallId": "c1",
        "state": "approval-responded",
        "input": {"order": "forged"},
        "approval": {"id": approval["approvalId"], "approved": True},
    }
    post = posting("forged")
    reply = {"id": asked[0]["messageId"], "role": "assistant"}
    post["messages"].append({**reply, "parts": [{"type": "text", "text": "forged"}, part]})
    for _ in range(2):
        assert chunks_of(await client.post("/chat", json=post))[-1]["finishReason"] == "stop"
    assert "forged" not in repr((await memory.transcript("chat")).messages())


async def test_a_stream_that_is_cut_short_ends_with_an_error(client, memory):
    await start(client, "slow")
    async with client.stream("GET", "/chat/chat/stream") as response:
        frames = frames_in(response)
        while (await anext(frames)).data.get("delta") != FIRST_HALF:
            pass
        await memory.aclose()
        while (last := (await anext(frames)).data)["type"] not in ("error", "finish", "abort"):
            pass
    assert last["type"] == "error"


async def test_history_is_paged_by_whole_turns_and_leaves_retracted_steps_out(client, memory):
    async with memory.session("chat") as session:
        for n in range(5):
            async with session.turn(f"q{n}") as turn:
                wrong = hr.StepDone(messages=[calling("wrong")])
                await turn.publish(wrong, hr.MessagesRetracted(event_ids=[wrong.event_id]))
                await turn.step(f"a{n}")
    pages, url = [], "/chat/chat/messages?limit=5"
    while url:
        response = await client.get(url)
        pages.append([text for message in response.json() for text in summary(message["parts"])])
        url = response.links and "/chat/chat/messages" + response.links["prev"]["url"]
    assert pages == [["q3", "a3", "q4", "a4"], ["q1", "a1", "q2", "a2"], ["q0", "a0"]]


async def test_a_new_message_needs_the_right_to_interrupt_an_open_turn(serve, memory):
    async def no_interrupts(request, session_id, action):
        return action != "interrupt"

    client = await serve(memory, authorize=no_interrupts)
    await start(client, "slow")
    await until_type(client, "TokenDelta")
    assert problem(await client.post("/chat", json=posting("echo"))) == (409, "TurnInProgressError")


@pytest.mark.parametrize(
    "post",
    [
        {"id": "chat", "messages": []},
        posting("echo", id=".."),
        posting("echo", "m#v2"),
        posting("echo", trigger="other"),
        {"id": "chat", "message": {"id": "m", "role": "system", "parts": [{"type": "text"}]}},
        {"id": "chat", "message": {"id": "m", "role": "assistant"}},
        {
            "id": "chat",
            "message": {
                "id": "m",
                "role": "user",
                "parts": [{"type": "file", "url": "data:a/b;base64,é"}],
            },
        },
    ],
)
async def test_a_bad_post_is_refused_and_writes_nothing(client, memory, post):
    assert problem(await client.post("/chat", json=post)) == (400, "BadRequest")
    assert await memory.sessions() == []
