"""The suite runs, and it notices a side that cheats. Nothing here depends on speed."""

import asyncio
import contextlib
import subprocess
import sys
import time
from functools import partial
from xml.etree import ElementTree

import msgspec
import pytest

import harness_replay as hr
from benchmarks import appends, logs, memory, replay, report, slow_disk, stalls, watchers, workload
from benchmarks.groups import TITLES
from benchmarks.measure import ROOT, Bench, IncompleteError, Row, in_process
from tests.support import programs

NEEDS = {"appends": "redis-server", "slow_disk": "redis-server", "postgres": "postgres"}
NEEDS["workers"] = NEEDS["finding"] = "postgres"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the suite needs Linux")


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT, capture_output=True, text=True
    )


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, rounds=3, quick=True)


@pytest.mark.parametrize("group", TITLES)
def test_each_group_completes(group):
    if group in NEEDS:
        programs.require(NEEDS[group])
    done = command(group, "--quick")
    assert done.returncode == 0, done.stderr
    assert any(line.startswith(("  met ", "  missed ")) for line in done.stdout.splitlines())


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["nothing"], "choose from"),
        (["--rounds=0"], "at least 1"),
        (["--quick", "--write"], "mean"),
    ],
)
def test_wrong_arguments_are_refused(arguments, advice):
    done = command(*arguments)
    assert done.returncode == 2
    assert advice in done.stderr


def emptied(event):
    return msgspec.structs.replace(event, messages=[hr.Message.assistant("")])


SPOILERS = {
    "lost": lambda events: events[:-1],
    "doubled": lambda events: [*events, events[-1]],
    "reordered": lambda events: events[::-1],
    "emptied": lambda events: [*events[:-1], emptied(events[-1])],
}


class ListLog:
    def __init__(self, spoil):
        self.spoil, self.events = spoil, []

    async def append(self, session, event):
        self.events.append(event)
        await asyncio.sleep(0)

    async def replay(self, session):
        events = self.spoil(self.events)
        chars = sum(len(event.messages[0].text) for event in events)
        return workload.Read([event.event_id for event in events], chars)


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
async def test_an_incomplete_log_gets_no_figure(spoil):
    log = ListLog(list)
    shape = appends.Shape(tasks=2, sessions=1, events_per_task=3)
    assert await appends.rate("it", shape, lambda: contextlib.nullcontext(log)) > 0
    with pytest.raises(IncompleteError):
        await appends.rate("it", shape, lambda: contextlib.nullcontext(ListLog(spoil)))

    log.events = [workload.step(number) for number in range(6)]
    assert await replay.rate("it", 6, partial(log.replay, 0)) > 0
    log.spoil = spoil
    with pytest.raises(IncompleteError):
        await replay.rate("it", 6, partial(log.replay, 0))


async def test_a_lost_token_gets_no_figure(bench, monkeypatch):
    delta = hr.Turn.delta
    monkeypatch.setattr(hr.Turn, "delta", lambda turn, text: text == "word3 " or delta(turn, text))
    monkeypatch.setattr(watchers, "PATIENCE_SECONDS", 0.2)
    with pytest.raises(IncompleteError, match="tokens of a reader"):
        await anext(watchers.run(bench))


async def test_a_short_replay_fails_across_processes(bench):
    store = await workload.long_session(bench, 5)
    with pytest.raises(IncompleteError, match="got 5, expected 6"):
        await in_process(memory._replay, store, 6)


def test_appends_faster_than_the_disk_get_no_figure():
    slow_disk.check_synced("it", 199)
    with pytest.raises(IncompleteError, match="did not sync"):
        slow_disk.check_synced("it", 201)


async def test_the_gauges_see_a_stall_and_a_spike():
    async def block():
        time.sleep(0.05)

    longest, _ = await stalls._longest_tick(block())
    assert longest >= 0.05
    peak = memory.Peak()
    assert len(b"x" * 2**27)
    assert peak.added_mib() > 64


async def test_every_side_stores_the_same_bytes(bench):
    store = await workload.long_session(bench, 1)
    [journal] = store.rglob("*.jsonl")
    async with hr.connect(store) as harness:
        [(event, _)] = await harness.latest(workload.SESSION)
    assert logs.encode(event) in journal.read_bytes()
    assert len(event.messages[0].text) == 1024


async def test_sides_take_turns_to_go_first(bench):
    calls = []

    async def side(name):
        calls.append(name)
        return len(calls)

    samples = await bench.interleave({name: partial(side, name) for name in "ab"})
    assert samples == {"a": [1, 4, 5], "b": [2, 3, 6]}


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (
            Row("A", "rows/s", [1e5, 123456.0, 2e5], "peer", [5e4], times=2),
            "met    A: 123,000 rows/s (100,000 to 200,000); peer 50,000 rows/s; 2.46x; target 2x",
        ),
        (Row("B", "ms", [4.0], "peer", [2.0], 1), "missed B: 4 ms; peer 2 ms; 0.50x; target 1x"),
        (Row("C", "ms", [1.001], "p", [1.0], 1), "missed C: 1 ms; p 1 ms; 0.99x; target 1x"),
        (Row("D", "MiB", [10.0], under=10), "missed D: 10 MiB; target under 10 MiB"),
        (Row("E", "open", [1016], rule=("all", False)), "missed E: 1,016 open; target all"),
        (Row("F", "ms", [0.5]), "F: 0.5 ms"),
    ],
)
def test_a_row_shows_its_ratio_and_verdict(row, text):
    assert report.line(row).strip() == text


def test_groups_are_written_separately(tmp_path):
    page = tmp_path / "performance.md"
    page.write_text(f"Before\n{report.START}\n{report.END}\nAfter\n")
    write = partial(report.write, page, ["One", "Two"])
    write("Two", [Row("Kept", "ms", [1.0], "peer", [3.0], 1), Row("Bare", "ms", [1.0])], "Here.")
    write("One", [Row("Old", "ms", [1.0], "peer", [1.0], 1)], "There.")
    write("One", [Row("New", "ms", [2.0], "peer", [1.0], 1)], "There.")

    text = page.read_text()
    places = [text.index(part) for part in ("Before", "| New |", "There.", "| Kept |", "After")]
    assert places == sorted(places)
    assert "Old" not in text
    chart = "".join(ElementTree.parse(page.with_suffix(".svg")).getroot().itertext())
    assert all(part in chart for part in ("Kept: peer", "3.00x", "New: peer", "0.50x"))
    assert "Old" not in chart


def test_the_readme_names_the_fastest_peer_of_the_published_tables(tmp_path):
    page, readme = tmp_path / "performance.md", tmp_path / "README.md"
    for path in (page, readme):
        path.write_text(f"{report.START}\n{report.END}\n")
    peers = {"slow": 1.0, "fast": 4.0, "bare msgspec": 9.0}
    rows = [Row("Appends, one task", "appends/s", [2.0], p, [rate]) for p, rate in peers.items()]
    report.write(page, ["One"], "One", rows, "Here.")
    report.write_headlines(readme, page)
    assert "| Appends, one task | fast | 0.50x |" in readme.read_text()

    readme.write_text(published := (ROOT / "README.md").read_text())
    report.write_headlines(readme, ROOT / "docs" / "performance.md")
    assert readme.read_text() == published
