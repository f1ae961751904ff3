"""The contract's plain loop passes the seam's checks, and faulty loops fail them."""

import itertools

import pytest

import harness_replay as hr
from harness_replay.testing.checks import CHECKS


def plain_loop(fault=None):
    async def result_of(turn, script, key, call):
        arguments = call.arguments
        if call.name == "refund":
            options = script.gate(call)
            answer = await turn.ask(
                "ask" if fault == "one key for all gates" else f"ask-{key}",
                options.title,
                tool_call_id=call.id,
                arguments=arguments,
                editable=options.editable,
                remember_as=options.remember_as,
            )
            if not answer.approved:
                return "Denied."
            arguments = arguments if fault == "ignores edits" else answer.arguments
        repeats = call.name == "search" or fault == "repeats every tool"
        try:
            return await (turn.repeatable if repeats else turn.once)(
                f"run-{key}", script.tool, call.name, arguments["order"], tool_call_id=call.id
            )
        except hr.OutcomeUnknownError:
            return "Outcome unknown."

    async def run(turn, script):
        for n in itertools.count():
            request = {"tools": ["refund", "lookup", "search"], "messages": await turn.history()}
            if fault == "forgets earlier turns":
                request["messages"] = await turn.history(limit=1)
            reply = await turn.model(f"reply-{n}", lambda r: script.reply(r["messages"]), request)
            calls = [block for block in reply.blocks if isinstance(block, hr.ToolCallBlock)]
            if not calls:
                return
            for place, call in enumerate(calls):
                result = await result_of(turn, script, f"{n}-{place}", call)
                await turn.step(hr.Message.tool_result(call.id, result), key=f"result-{n}-{place}")

    return run


@pytest.mark.parametrize("check", CHECKS)
async def test_a_plain_loop_passes(check):
    await check(plain_loop())


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("one key for all gates", "an_approval_covers_one_call"),
        ("ignores edits", "edits_are_what_runs_and_reach_the_model_with_the_note"),
        ("repeats every tool", "a_tool_that_was_cut_off_is_not_called_again"),
        ("forgets earlier turns", "the_model_and_people_see_the_same_conversation"),
    ],
)
async def test_a_faulty_loop_fails(fault, name):
    (check,) = (check for check in CHECKS if check.__name__ == name)
    with pytest.raises((AssertionError, hr.IdempotencyCollisionError)):
        await check(plain_loop(fault))
