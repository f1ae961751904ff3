import json
import re

import pytest

from tests.cli.conftest import cli, objects
from tests.testing.agents import OverloadedError, Shop, converse, record_refunds

same = Shop()
stricter = Shop(system="You help with orders.\nNever refund anything.")


@pytest.fixture(autouse=True)
async def sessions(harness):
    for session_id in ("a", "b"):
        await record_refunds(harness, session_id)
    async with harness.session("old") as session, session.turn("Hello") as turn:
        await turn.step("Hi.")


async def test_unchanged_code_passes(store):
    result = await cli("rerun", store, "--agent", f"{__name__}:same")
    assert result.output == "2 session(s) run as recorded; 1 have no recorded requests\n"
    assert (result.exit_code, same.ran) == (0, [])


async def test_equal_differences_are_one_group(store):
    result = await cli("rerun", store, "--agent", f"{__name__}:stricter")
    assert result.exit_code == 1
    assert result.output.splitlines() == [
        "request.system changed",
        "  - 'Ask before you refund.'",
        "  + 'Never refund anything.'",
        "  in 2 session(s): a (seq 4), b (seq 4)",
        "",
        "error: 2 of 2 session(s) differ; 1 have no recorded requests",
    ]
    result = await cli("rerun", store, "b", "--agent", f"{__name__}:stricter", "--json")
    [found] = objects(result.stdout)
    assert (found["ok"], len(found["differences"])) == (False, 6)
    ignoring = await cli("rerun", store, "--agent", f"{__name__}:stricter", "--ignore", "system")
    assert ignoring.exit_code == 0


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["old", "--agent", f"{__name__}:same"], 1, "NoRecordedRequestsError"),
        (["typo", "--agent", f"{__name__}:same"], 1, "no session 'typo'"),
        (["--agent", "shop.py"], 2, "as module:name"),
        (["--agent", f"{__name__}:nothing"], 2, "cannot be imported"),
    ],
)
async def test_checking_nothing_is_no_success(store, words, status, message):
    result = await cli("rerun", store, *words)
    assert (result.exit_code, message in result.stderr) == (status, True)


async def test_show_prints_a_request(store):
    request = json.loads((await cli("show", store, "a", "--request", 4)).output)
    assert (request["system"], len(request["messages"])) == (Shop.system, 1)
    assert "no model call" in (await cli("show", store, "a", "--request", 3)).stderr


async def test_show_has_seqs_durations_and_tokens(store, harness):
    async with harness.session("a") as session:
        with pytest.raises(OverloadedError):
            await converse(session, Shop([OverloadedError("a secret")]), "Again")
    shown = re.sub(r"[\d.]+ m?s\b", "T", (await cli("show", store, "a")).output)
    assert " · T · 3,600 tokens in, 90 out\n" in shown
    assert "\n 4  model      small-1 · T · 1,200 tokens in, 30 out\n    call       lookup(" in shown
    assert "\n 9  tool       run-0-call_0: done · T\n" in shown
    assert re.search(r"\d  model      OverloadedError · T\n\d+  failed", shown)
    assert "secret" not in shown
    assert "tokens" not in (await cli("show", store, "a", "--no-details")).output
    assert "\n3  user " in (await cli("show", store, "old", "--details")).output


async def test_show_at_a_seq(store):
    shown = (await cli("show", store, "a", "--at", 14)).output
    assert "Waiting for an answer" in shown
    assert "Refunded." not in shown
    assert "ends at seq" in (await cli("show", store, "a", "--at", 9999)).stderr
