"""After a redaction the store holds the text in no form, and the session goes on."""

import asyncio
import base64
import json
from urllib.parse import quote, quote_plus

import pytest
from click.testing import CliRunner

import harness_replay as hr
from harness_replay.cli import main
from harness_replay.journal.state import load_state
from harness_replay.operations import redact_session
from tests.integrations.shops import SHOPS, approve_all
from tests.operations import helpers
from tests.operations.helpers import batch_ends, converse, exported, holds
from tests.support.events import Note, collect

# Each has the tail 1234, so that a search for that finds whatever is left of any escaped form.
SECRET = "sk-live-Zq1234"
AWKWARD = 'pa"ss\\},é\n😀 /Zq1234'
MARK = "[redacted]"


class Leaky:
    """An agent that puts its prompt wherever text can go."""

    def __init__(self):
        self.ran = []

    async def model(self, request):
        prompt = request["messages"][0].text
        call = hr.ToolCallBlock("c", "save", {"key": prompt, prompt: 1})
        return hr.Message("assistant", [hr.ThinkingBlock(prompt, "signed"), call])

    async def tool(self, arguments):
        self.ran.append(arguments)
        return {"echo": json.dumps(arguments), "large": arguments["key"] + "x" * 5000}

    async def __call__(self, turn):
        prompt = turn.prompt
        request = {"system": f"About {prompt}", "messages": await turn.history(), prompt: 1.50}
        (_, call) = (await turn.model("reply", self.model, request)).blocks
        await turn.once(f"save-{prompt}", self.tool, call.arguments)
        body = json.dumps(call.arguments)
        gate = await turn.open_gate("ask", prompt, body, arguments=call.arguments, private=prompt)
        if "ask" in turn.answers and gate.id == turn.answers["ask"].gate_id:
            await turn.model("last", self.model, request | {"more": [prompt]})


async def test_the_text_is_nowhere_and_the_turn_goes_on(target, connect):
    secret = AWKWARD
    harness, agent = await connect(target, offload_bytes=4096), Leaky()
    await harness.update_session("chat", title=secret, metadata={secret: secret})
    origin = {"by": secret, "context": {secret: secret}}
    async with harness.session("chat") as session, session.turn(f"Use {secret}.", **origin) as turn:
        await agent(turn)
    await harness._journals.backend.post("chat", "r", json.dumps({"text": secret}).encode())
    (gate,), ends = await harness.open_gates(), await batch_ends(harness)
    assert await harness.search("Zq1234")

    report = await redact_session(harness, "chat", secret)

    assert report.changed and report.kept == []
    assert b"Zq1234" not in await exported(harness)
    assert target == "memory:" or not await holds(target, "Zq1234")
    assert target == "memory:" or not await holds(target, "zq1234")
    assert await batch_ends(harness) == ends
    assert await harness.search("Zq1234") == [] and await harness.search(MARK)
    assert [(g.id, g.title) for g in await harness.open_gates()] == [(gate.id, f"Use {MARK}.")]
    await harness.answer("chat", gate.id, "approve")
    async with harness.session("chat") as session, session.resume() as turn:
        await agent(turn)
    assert len(agent.ran) == 1
    first, last = [call async for call in harness.model_calls("chat")]
    assert first.request["system"] == f"About Use {MARK}."
    assert first.request[f"Use {MARK}."] == 1.5 and last.request["more"] == [f"Use {MARK}."]
    assert first.reply.blocks[0] == hr.ThinkingBlock(f"Use {MARK}.", None)
    assert (await redact_session(harness, "chat", secret)).changed == []


async def redacted(harness, text, /, **fields):
    async with harness.session("chat") as session:
        await session.publish(Note(**fields))
    await redact_session(harness, "chat", text)
    return (await harness.latest("chat", 1))[0].event


@pytest.mark.parametrize("secret", [SECRET, AWKWARD], ids=["plain", "awkward"])
async def test_escaped_forms_are_found(memory, secret):
    def forms(text):
        nested = json.dumps({"a": json.dumps({"b": json.dumps([text, "n"], ensure_ascii=False)})})
        return [nested, f"Error: {nested}", f"{text!r}", ascii(text), str(text.encode())]

    urls = [quote(secret, safe=""), quote_plus(secret), quote(quote(secret))]
    every_char = "".join(f"\\u{ord(char):04X}" for char in SECRET)
    note = await redacted(memory, secret, data=[forms(secret), urls])
    assert note.data == [forms(MARK), [MARK] * 3]
    assert (await redacted(memory, SECRET, text=f'["{every_char}"]')).text == f'["{MARK}"]'


@pytest.mark.parametrize("secret", [SECRET, AWKWARD], ids=["plain", "awkward"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
async def test_base64_keeps_its_length_and_its_other_bytes(memory, secret, encode):
    spelled = [secret.encode(), json.dumps(secret)[1:-1].encode(), secret.encode("utf-16-le")]
    files = [
        b"\xfb\xff" * 20 + b"." * shift + text + b"\xfe" * after
        for shift, text in enumerate(spelled)
        for after in (0, 1, 50)
    ]
    urls = [f"data:text/plain;base64,{encode(file).decode()}" for file in files]
    note = await redacted(memory, secret, data=urls)
    for old, url in zip(files, note.data, strict=True):
        new = base64.urlsafe_b64decode(url.partition(",")[2])
        assert len(new) == len(old) and new[:40] == old[:40]
        assert b"Zq1234" not in new.replace(b"\0", b"") and MARK.encode() in new.replace(b"\0", b"")


async def test_numbers_names_and_text_that_blocks_share(memory):
    data = {"ada@example.com": 1, MARK: 2, "card": 4242424242424242, "big": 2**70, "tiny": 1e-7}
    assert list((await redacted(memory, "ada@example.com", data=data)).data.items())[:2] == [
        (f"{MARK} 2", 1),
        (MARK, 2),
    ]
    assert (await redacted(memory, "4242424242424242", data=data)).data == data | {"card": MARK}
    halves = hr.Message("assistant", [hr.TextBlock("Key: sk-li"), hr.TextBlock("ve-Zq1234, then")])
    async with memory.session("chat") as session, session.turn("Hello") as turn:
        await turn.step(halves)
    await memory.update_session("chat", title="My key is sk-live…")
    await redact_session(memory, "chat", SECRET)
    assert (await memory.transcript("chat")).messages()[-1].text == f"Key: {MARK}{MARK}, then"
    assert (await memory.session_info("chat")).title == f"My key is {MARK}…"


@pytest.mark.parametrize("text", ["1", "4", "-", "2026", "user", "text", "id", '"', ":", "n"])
async def test_a_text_that_the_format_has_too_harms_no_record(memory, text):
    async with memory.session("chat") as session, session.turn(f"A {text} B") as turn:
        await Leaky()(turn)
    await redact_session(memory, "chat", text)
    (turn,) = (await memory.transcript("chat")).turns
    assert (turn.status, turn.messages[0].text) == ("paused", f"A {MARK} B")
    assert (await anext(memory.model_calls("chat"))).request["messages"]
    assert len(await memory.open_gates()) == 1


async def test_ids_stay_and_are_reported(memory):
    async with memory.session(SECRET) as session, session.turn(SECRET, turn_id=f"t-{SECRET}"):
        pass
    report = await redact_session(memory, SECRET, SECRET)
    (turn,) = (await memory.transcript(SECRET)).turns
    assert (turn.id, turn.status, turn.messages[0].text) == (f"t-{SECRET}", "done", MARK)
    assert set(report.kept) >= {seq async for _, seq in memory.history(SECRET)}


@pytest.mark.parametrize("framework", SHOPS)
@pytest.mark.parametrize("secret", [SECRET, 'a"},{é\\Zq1234', "987654321"])
async def test_a_frameworks_paused_turn_resumes(connect, tmp_path, framework, secret):
    harness, shop = await connect(tmp_path), SHOPS[framework]()

    async def tool(name, order):
        shop.ran.append(f"{name}:{order}")
        return secret

    shop.tool = tool
    async with harness.session("chat") as session:
        assert await shop.run(session, f"{secret} lookup:1 refund:2 / refund:3") is None
        await approve_all(session)
        assert await shop.run(session) is None
    assert (await redact_session(harness, "chat", secret)).kept == []
    assert not await holds(str(tmp_path), secret[-6:])
    async with harness.session("chat") as session:
        await approve_all(session)
        assert await shop.run(session) == "All done. "
        assert await shop.run(session, "Thanks") == "Hello there. "
    assert shop.ran == ["lookup:1", "refund:2", "refund:3"]
    assert shop.requests[-1][0][1].startswith(MARK)
    assert all([call.request async for call in harness.model_calls("chat")])


async def test_readers_go_on_and_see_each_event_once(target, connect):
    harness = await connect(target, offload_bytes=200_000, poll_seconds=0.02)
    other = harness if target == "memory:" else await connect(target, poll_seconds=0.02)
    async with harness.session("chat") as session:
        for chars in [250_000] * 2 + [150_000] * 25:
            await session.publish(Note(text=SECRET + "." * chars))
    at_a_blob, between_pages = other.history("chat"), other.history("chat", after=3)
    await anext(at_a_blob), await anext(between_pages)
    async with other.watch("chat", after=None) as stream:
        await redact_session(harness, "chat", SECRET)
        async with harness.session("chat") as session:
            seq = await session.publish(Note(text="later"))
        assert (await anext(stream)).seq == seq
    for cursor, first in ((at_a_blob, 3), (between_pages, 5)):
        rest = [found async for found in cursor]
        assert [seq for _, seq in rest] == list(range(first, 29))
        assert rest[-1].event.text.startswith(MARK)


async def test_a_slow_listing_cannot_bring_the_old_checkpoint_back(harness):
    await converse(harness, blob_chars=1)
    backend = harness._journals.backend
    (head,) = (await backend.heads(["chat"], checkpoints=True)).values()
    state = await load_state(harness._journals, "chat")
    await redact_session(harness, "chat", "$40")
    await backend.remember("chat", state.checkpoint(), head.edition)
    assert [gate.title for gate in await harness.open_gates()] == [f"Refund {MARK}?"]
    assert (await backend.heads(["chat"]))["chat"].written_at == head.written_at


async def test_refusals_change_nothing(harness, session):
    await session.publish(Note(text=SECRET))
    for error, session_id, text in [
        (hr.LeaseHeldError, "chat", SECRET),
        (hr.SessionNotFoundError, "other", SECRET),
        (TypeError, "chat", SECRET.encode()),
        *((ValueError, "chat", text) for text in ("", " \n", "act", "x" * 20_000)),
    ]:
        with pytest.raises(error) as raised:
            await redact_session(harness, session_id, text, wait=0.01)
        assert SECRET not in str(raised.value)
    await session.publish(Note())
    assert len(await collect(harness.history("chat"))) == 2


async def test_a_cancelled_redaction_is_whole_or_undone(harness):
    await helpers.add_batches(harness, 3, chars=4)
    async for _ in helpers.cancelled_at_each_step(lambda: redact_session(harness, "chat", "xxxx")):
        assert len({event.text async for event, _ in harness.history("chat")}) == 1
    assert {event.text async for event, _ in harness.history("chat")} == {MARK}


@pytest.mark.parametrize("moment", ["writing", "replaced"])
async def test_a_killed_redaction_is_whole_or_undone(shared_target, connect, moment):
    harness = await connect(shared_target)
    async with (await connect(shared_target, offload_bytes=4096)).session("chat") as session:
        for chars in (5000, 5000, 0, 0):
            await session.publish(Note(text="xxxx" + "." * chars))
    await helpers.run_until_killed("redact", shared_target, moment)
    seen = {event.text[:4] async for event, _ in harness.history("chat")}
    assert seen == {"xxxx" if moment == "writing" else MARK[:4]}
    assert await holds(shared_target, "xxxx")
    if moment == "writing":
        await redact_session(harness, "chat", "xxxx")
    else:
        await connect(shared_target)
    assert not await holds(shared_target, "xxxx")


async def test_staging_that_a_power_loss_brings_back_is_erased_too(tmp_path, connect):
    store = str(tmp_path / "store")
    async with (await connect(store, offload_bytes=4096)).session("chat") as session:
        for chars in (5000, 5000, 0, 0):
            await session.publish(Note(text="xxxx" + "." * chars))
    await helpers.run_until_killed("redact", store, "replaced")
    (blobs := tmp_path / "store/staging/earlier/blobs").mkdir(parents=True)
    (blobs / "copy").write_text("xxxx")
    await connect(store)
    assert not await holds(store, "xxxx")


async def test_the_command_reads_standard_input(tmp_path, connect):
    store = str(tmp_path / "store")
    await converse(harness := await connect(store), blob_chars=1)
    typed = b"\xef\xbb\xbf" + helpers.CARD.encode() + b"\r\n"
    result = await asyncio.to_thread(CliRunner().invoke, main, ["redact", store, "chat"], typed)
    assert (result.exit_code, result.stdout) == (0, "redacted 1 record(s) of session chat\n")
    assert not await holds(store, helpers.CARD) and await harness.open_gates()
    result = await asyncio.to_thread(CliRunner().invoke, main, ["redact", store, "chat"], b"\n")
    assert result.exit_code == 2
