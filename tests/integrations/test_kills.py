"""The ways an agent loses work or repeats it, each in a real process that gets SIGKILL."""

import asyncio
import json
import signal
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.integrations.shops import approve_all, prompts, told
from tests.support import preloaded

ROOT = Path(__file__).parents[2]


# The two stores and the two modes are paired.
SETTINGS = [
    ("pydantic_ai", "files", True),
    ("pydantic_ai", "postgres", False),
    ("openai_agents", "files", False),
    ("openai_agents", "postgres", True),
    ("langgraph", "files", True),
]


@pytest.fixture(params=SETTINGS, ids=lambda setting: "-".join(map(str, setting)))
def setting(request):
    return request.param


@pytest.fixture
def framework(setting):
    return setting[0]


@pytest.fixture
def target(request, setting, tmp_path):
    if setting[1] == "postgres":
        return request.getfixturevalue("postgres_url")
    return str(tmp_path / "store")


@pytest.fixture
async def workers(framework, target, setting, tmp_path):
    ledger, started = tmp_path / "ledger", []
    ledger.touch()

    class Workers:
        async def start(self, **options):
            options |= {"framework": framework, "target": target, "ledger": str(ledger)}
            arguments = json.dumps({"stream": setting[2], **options})
            command = (*preloaded.python(), "-m", "tests.integrations.worker", arguments)
            started.append(
                await asyncio.create_subprocess_exec(*command, cwd=ROOT, stdin=PIPE, stdout=PIPE)
            )
            return started[-1]

        async def killed(self, **options):
            process = await self.start(**options)
            await process.communicate()
            assert process.returncode == -signal.SIGKILL

        @property
        def refunds(self):
            return len(ledger.read_text().split())

    yield Workers()
    for process in started:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def paused_at_a_refund(shop, harness):
    async with harness.session("chat") as session:
        await shop.run(session, "refund:7")
        return session.open_gates[0]


async def check_the_next_run(shop, session, result):
    assert await shop.run(session, "thanks") == "Hello there. "
    assert prompts(shop) == ["refund:7", "thanks"]
    assert [text[: len(result)] for text in told(shop)] == [result]
    assert [turn.status for turn in (await session.transcript()).turns] == ["done", "done"]


async def test_killed_mid_text_keeps_the_prompt(workers, shop, harness):
    await workers.killed(prompt="refund:7", die_at="text")
    async with harness.session("chat", wait=60) as session:
        (turn,) = (await session.transcript()).turns
        assert (turn.status, turn.messages[0].text) == ("interrupted", "refund:7")
        await shop.run(session, "are you there?")
    assert shop.requests == [[("user", "refund:7"), ("user", "are you there?")]]


@pytest.mark.parametrize(("die_at", "wait"), [("gate", True), ("paused", False)])
async def test_killed_at_the_approval_keeps_it(workers, shop, harness, die_at, wait):
    await workers.killed(prompt="refund:7", die_at=die_at, wait=wait)
    (gate,) = await harness.open_gates()
    assert (gate.title, gate.tool_call_id) == ("Run refund?", "call_0")
    async with harness.session("chat", wait=60) as session:
        await approve_all(session)
        assert await shop.run(session) == "All done. "
        await check_the_next_run(shop, session, "refund 7 ok")
    assert (workers.refunds, shop.ran) == (0, ["refund:7"])


@pytest.mark.parametrize(
    ("die_at", "result", "status"),
    [("refund", "Outcome unknown", "unknown"), ("after tools", "refund 7 ok", "done")],
)
async def test_killed_after_the_approval_refunds_once(
    workers, shop, harness, die_at, result, status
):
    gate = await paused_at_a_refund(shop, harness)
    await workers.killed(approve=gate.id, die_at=die_at)
    async with harness.session("chat", wait=60) as session:
        assert await shop.run(session) == "All done. "
        assert [call.status for call in (await session.transcript()).turns[0].tool_calls] == [
            status
        ]
        await check_the_next_run(shop, session, result)
    assert (workers.refunds, shop.ran) == (1, [])


async def test_two_processes_that_approve_at_once_refund_once(workers, shop, harness):
    gate = await paused_at_a_refund(shop, harness)
    rivals = [await workers.start(approve=gate.id, race=True) for _ in range(2)]
    for rival in rivals:
        assert await rival.stdout.readline() == b"ready\n"
    outputs = await asyncio.gather(*(rival.communicate(b"go\n") for rival in rivals))
    reports = [json.loads(stdout) for stdout, _ in outputs]
    assert sorted(report["answered"] for report in reports) == [False, True]
    assert sorted(report["output"] for report in reports) == ["All done. ", "nothing to resume"]
    async with harness.session("chat", wait=60) as session:
        await check_the_next_run(shop, session, "refund 7 ok")
    assert (workers.refunds, shop.ran) == (1, [])
