import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import harness_replay as hr
from tests.cli.conftest import Note, cli, objects
from tests.finding.stores import chat


@pytest.fixture
async def shop(harness):
    async def model(request):
        usage = hr.Usage(input_tokens=100, output_tokens=7)
        return hr.ModelReply(hr.Message.assistant("Sure."), request["model"], usage)

    async def refund(works):
        return 1 / works

    await harness.update_session("a", title="Re\x1bfund", owner="ada", metadata={"team": "billing"})
    async with harness.session("a") as session:
        async with session.turn("Refund order 7") as turn:
            await turn.model("m", model, {"model": "large"})
            await turn.once("t", refund, True)
            async with turn.subagent("helper", "Check") as helper:
                await helper.model("m", model, {"model": "small"})
        with pytest.raises(ZeroDivisionError):
            async with session.turn("Again") as turn:
                await turn.model("m", model, {"model": "large"})
                await turn.once("t", refund, False)
        await session.publish(Note(text="hidden", visibility="internal"))
    await chat(harness, "b", "x " * 400_000 + "needle")


async def test_ls_shows_titles_and_takes_the_filters(store, shop):
    header, line, _ = (await cli("ls", store)).output.splitlines()
    assert (header.split()[-2:], line.split()[-2:]) == (["OWNER", "TITLE"], ["ada", r"Re\x1bfund"])
    for words in (["--owner=ada"], ["--last-turn=failed"], ["--metadata=team=billing", "--recent"]):
        assert [
            row["id"] for row in objects((await cli("ls", store, "--json", *words)).output)
        ] == ["a"]
    assert (await cli("ls", store, "--metadata=team")).exit_code == 2


async def test_search_gives_the_same_with_and_without_an_index(store, shop):
    index = Path(store, "cache/index.sqlite")
    without = (await cli("search", store, "NEEDLE", "--json")).output
    assert [(hit["session_id"], hit["snippet"][-8:]) for hit in objects(without)] == [
        ("b", "x needle")
    ]
    assert not index.exists()
    for words in ([], ["--rebuild"]):
        assert (await cli("index", store, *words)).exit_code == 0
        assert b"needle" in index.read_bytes()
        assert (await cli("search", store, "NEEDLE", "--json")).output == without
    assert "raise --limit" in (await cli("search", store, "fund", "--limit=1")).stderr
    assert (await cli("search", store, "hidden")).output == "no matches\n"


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("owner", {"ada": (2, 1, 3, 2, 1, 300), None: (1, 0, 0, 0, 0, 0)}),
        ("model", {"large": (2, 1, 2, 0, 0, 200), "small": (1, 0, 1, 0, 0, 100)}),
        ("tool", {"refund": (2, 1, 0, 2, 1, 0)}),
    ],
)
async def test_stats(store, shop, by, expected):
    names = ("turns", "failed_turns", "model_calls", "tool_calls", "tool_errors", "input_tokens")
    rows = objects((await cli("stats", store, "--by", by, "--json")).output)
    assert {
        row[by].rpartition(".")[2] if row[by] else None: tuple(row[n] for n in names)
        for row in rows
    } == expected
    assert (await cli("stats", store, "--by", by)).output.startswith(by.upper())


async def test_a_failed_call_counts_against_the_model_that_was_asked(store, harness):
    async def overloaded(request):
        raise ConnectionError

    async def nameless(request):
        return hr.Message.assistant("Sure.")

    await chat(harness, "no model", "Hello")
    async with harness.session("chat") as session, session.turn("Hello") as turn:
        with pytest.raises(ConnectionError):
            await turn.model("reply", overloaded, {"model": "large"})
        await turn.model("reply", nameless, {"model": "small"})
        await turn.model("summary", nameless, "Sum it up.")
    _, *lines = (await cli("stats", store, "--by", "model")).output.splitlines()
    assert [re.split(r"\s{2,}", line)[:5] for line in lines] == [
        ["large", "1", "0", "1", "1"],
        ["small", "1", "0", "1", "0"],
        ["(unnamed model)", "1", "0", "1", "0"],
        ["total", "2", "0", "3", "1"],
    ]


async def test_stats_by_day_leave_out_the_time_that_a_turn_waited(store, harness):
    start = datetime(2030, 1, 1, 23, 59, tzinfo=UTC)
    steps = [(hr.TurnStarted, 0), (hr.TurnPaused, 2), (hr.TurnResumed, 900), (hr.TurnDone, 903)]
    async with harness.session("chat") as session:
        for day in range(3):
            for kind, seconds in steps:
                await session.publish(
                    kind(turn_id=f"t{day}", created_at=start + timedelta(day, seconds))
                )
    result = await cli("stats", store, "--since=2030-01-02", "--until=2030-01-02", "--json")
    [row] = objects(result.output)
    assert (row["day"], row["turn_seconds"]) == ("2030-01-02", {"total": 5, "median": 5, "p95": 5})


async def test_events_resolves_large_records_and_goes_on_past_damage(store, shop):
    public = (await cli("events", store)).output
    assert "needle" in public
    assert "hidden" not in public
    assert {(row["session_id"], row["owner"]) for row in objects(public)} == {
        ("a", "ada"),
        ("b", None),
    }
    assert "hidden" in (await cli("events", store, "--view=internal", "--owner=ada")).output
    journal = Path(store, "sessions/a.jsonl")
    journal.write_bytes(journal.read_bytes().replace(b"Again", b"Again"[::-1]))
    for command, sign in (("events", "needle"), ("stats", "TURNS")):
        result = await cli(command, store)
        assert (result.exit_code, sign in result.stdout) == (1, True)
        assert "verify" in result.stderr
