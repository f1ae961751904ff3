import asyncio
import functools
from datetime import timedelta

import pytest

import harness_replay as hr
from harness_replay.harness import journals_of
from harness_replay.operations import delete_session
from harness_replay.session import indexer
from harness_replay.session.updates import default_title
from tests.finding.stores import all_pages, assert_index_is_whole, chat
from tests.support.events import Note


async def found(harness, query, **filters):
    return [hit.snippet for hit in await harness.search(query, **filters)]


async def test_a_query_is_plain_text_in_any_script(harness):
    texts = [
        "salt AND pepper",
        "pepper, salt",
        "100% of a_b*",
        'say "hi"',
        "我想申请退款。",
        "\uff21\uff22\uff23 İz",
    ]
    for n, text in enumerate(texts):
        await chat(harness, f"s{n}", text)
    for query, n in {
        "salt  and\nPEPPER": 0,
        "%": 2,
        "_b*": 2,
        '"hi"': 3,
        '"': 3,
        "退款": 4,
        "申": 4,
        "abc iz": 5,
    }.items():
        assert await found(harness, query) == [texts[n]], query
    for query in ("sal*", "s%t", "salt OR pepper", "NEAR(a b)", "\\", "'", "", " ", "\0", "\ud800"):
        assert await found(harness, query) == [], query
    await assert_index_is_whole(harness)
    with pytest.raises(ValueError, match="500 characters"):
        await harness.search("x" * 501)


async def test_it_finds_ids_titles_tools_and_an_applications_events(harness):
    await harness.update_session("cust-48213", title="Old name")
    assert await found(harness, "old name") == ["Old name"]
    await harness.update_session("cust-48213", title="New name")
    async with harness.session("cust-48213") as session, session.turn("hi") as turn:
        call = hr.ToolCallBlock("c", "issue_refund", {"order": 7731})
        seq = await session.publish(hr.StepDone(messages=[hr.Message("assistant", [call])]))
        await turn.step(hr.Message.tool_result("c", "It timed out."))
        await session.publish(Note(text="my own event"))
    assert await found(harness, "name") == ["New name"]
    assert await harness.search("821") == [
        hr.SearchHit(session_id="cust-48213", seq=0, snippet="cust-48213", title="New name")
    ]
    assert [hit.seq for hit in await harness.search("issue_ref")] == [seq]
    for query in ("7731", "timed out", "own event"):
        assert len(await found(harness, query)) == 1
    assert await found(harness, "refund 7731") == []


@pytest.mark.parametrize("prompt", ["Refund  order 7", "Refund order 7, " + "please " * 20])
async def test_a_title_that_was_made_of_a_prompt_is_no_second_hit(harness, prompt):
    await harness.update_session("chat", title=default_title(prompt))
    async with harness.session("chat") as session:
        async with session.turn(prompt) as turn:
            reply = await turn.step("No refund.")
        (first,) = (await session.transcript()).turns
    hits = await all_pages(functools.partial(harness.search, "refund"), 1, lambda hit: hit)
    assert [hit.seq for hit in hits] == [reply - 1, reply]

    async with harness.session("chat") as session:
        await session.publish(hr.MessagesRetracted(event_ids=[first.events[0].event_id]))
    assert await found(harness, "refund") == [default_title(prompt), "No refund."]


async def test_it_never_matches_private_data(harness):
    async def tool(argument):
        return "hush result"

    async def model(request):
        return hr.Message.assistant("ok")

    await harness.update_session("chat", owner="hush", metadata={"hush": "hush"})
    async with harness.session("chat") as session:
        await session.publish(Note(text="hush", visibility="internal"))
        await session.publish(hr.SessionStarted(title="hush", visibility="internal"))
        with pytest.raises(ValueError, match="hush"):
            async with session.turn("hi", context={"key": "hush"}) as turn:
                await turn.once("k", tool, "hush argument")
                await turn.model("m", model, {"system": "hush" * 200_000})
                await turn.open_gate("g", "Go?", private="hush")
                raise ValueError("hush")
    assert await found(harness, "hush") == []
    assert await found(harness, "go?") == ["Go?"]


async def test_it_finds_text_anywhere_in_a_large_record(harness, monkeypatch):
    monkeypatch.setattr(indexer, "CHARS_PER_STORE", 1000)
    text = " ".join(f"w{n}x" for n in range(90_000))
    await chat(harness, "chat", text, "the end")
    for start in (0, 7100, 8150, 300_000, len(text) - 80):
        [snippet] = await found(harness, text[start : start + 80])
        assert text[start : start + 80].strip() in snippet
        assert len(snippet) < 210
    assert await found(harness, "the end") == ["the end"]
    await assert_index_is_whole(harness)


async def test_a_queued_prompt_is_found_once_before_and_after_its_turn(harness):
    async def agent(turn):
        pass

    turn_id = await harness.send("chat", "needle")
    assert await found(harness, "needle") == ["needle"]
    async with hr.Worker(harness, agent):
        await harness.wait("chat", turn_id)
    assert await found(harness, "needle") == ["needle"]


async def test_a_reader_sees_what_an_open_session_has_added_and_taken_back(shared_target, connect):
    writer = await connect(shared_target)
    reader = await connect(shared_target, read_only=True)
    session = await writer.session("chat")
    step = hr.StepDone(messages=[hr.Message.assistant("needle one")])
    await session.publish(step)
    assert await found(writer, "needle") == await found(reader, "needle") == ["needle one"]
    await session.publish(Note(text="needle two"), hr.MessagesRetracted(event_ids=[step.event_id]))
    assert await found(reader, "needle") == await found(writer, "needle") == ["needle two"]


@pytest.mark.parametrize("filters", [{}, {"owner": "ada"}])
async def test_paging_goes_on_when_its_last_session_is_deleted_or_written(target, connect, filters):
    harness = await connect(target)
    for n in range(9):
        await harness.update_session(f"s{n}", owner="ada")
    order = [info.id for info in await harness.sessions(order="recent")]

    async def page(on, after):
        return [i.id for i in await on.sessions(order="recent", after=after, limit=3, **filters)]

    assert await page(harness, None) == order[:3]
    await delete_session(harness, order[2])
    assert (
        await page(harness if target == "memory:" else await connect(target), order[2])
        == order[3:6]
    )
    assert await page(harness, order[2]) == order[3:6]
    await harness.update_session(order[5], title="Moved to the top")
    assert await page(harness, order[5]) == order[6:]


async def test_an_expired_gate_changes_the_state_that_filters_see(harness, monkeypatch):
    async with harness.session("chat") as session, session.turn("hi") as turn:
        gate = await turn.open_gate("k", "Go?", deadline=timedelta(hours=1))
    assert [info.id for info in await harness.sessions(state="waiting")] == ["chat"]
    monkeypatch.setattr("harness_replay.session.listing.now", lambda: gate.deadline)
    assert await harness.sessions(state="waiting") == []
    assert [info.id for info in await harness.sessions(state="ready")] == ["chat"]


async def test_an_index_in_use_is_kept_up_between_searches(harness, monkeypatch):
    monkeypatch.setattr(indexer, "UPKEEP_DELAY_SECONDS", 0)
    monkeypatch.setattr(indexer, "UPKEEP_SHARE", 1)
    index = journals_of(harness).reader.index
    await chat(harness, "first", "hello")
    await harness.search("hello")
    await chat(harness, "second", "hello")
    async with asyncio.timeout(20):
        while await index.behind(text=True, after=None, recent=False, limit=9):
            await asyncio.sleep(0.01)
    assert (await index.known(["second"], "hello"))["second"].passages


@pytest.mark.parametrize(
    "filters",
    [
        {"state": "busy"},
        {"last_turn": "ok"},
        {"prefix": "\0"},
        {"owner": 7},
        {"metadata": {"a": id}},
    ],
)
async def test_a_bad_filter_is_refused(connect, filters):
    with pytest.raises((TypeError, ValueError), match=next(iter(filters))):
        await (await connect("memory:")).sessions(**filters)
