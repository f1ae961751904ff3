"""What every integration promises, one check each."""

import contextlib
from collections.abc import Awaitable, Callable

from harness_replay.events import types as ev
from harness_replay.events.messages import Message
from harness_replay.session.turn import Turn
from harness_replay.testing import DivergenceError, Recording
from harness_replay.testing.checks.script import REFUSED_PROMPT, SPEECHLESS_PROMPT, Script
from harness_replay.testing.checks.trial import Run, Trial, expect

_APPROVE: dict[str, object] = {"action": "approve"}

CHECKS: list[Callable[[Run], Awaitable[None]]] = []


def _check(steps: Callable[[Trial], Awaitable[None]]) -> None:
    async def check(run: Run) -> None:
        async with Trial.of(run) as trial:
            await steps(trial)

    check.__name__ = check.__qualname__ = steps.__name__
    CHECKS.append(check)


def _told(trial: Trial, *words: str) -> None:
    """The model's last request has these words after its last call."""
    seen = trial.script._requests[-1]
    last_call = max(place for place, (kind, _) in enumerate(seen) if kind == "call")
    told = " ".join(text for _, text in seen[last_call + 1 :])
    expect(f"the words that {told!r} lacks", [word for word in words if word not in told], [])


@_check
async def the_model_and_people_see_the_same_conversation(trial: Trial) -> None:
    await trial.say("lookup:1 search:2")
    await trial.say("thanks")
    said = ["lookup:1 search:2", "Let me check.", "Re: lookup:1 search:2", "thanks"]
    sent = [text for kind, text in trial.script._requests[-1] if kind in ("user", "assistant")]
    expect("the model's history", sent, said)
    expect("its results", sorted(trial.script._last("result")), ["lookup 1 ok", "search 2 ok"])
    expect("the transcript", await trial.texts(), [*said, "Re: thanks"])
    calls = (await trial.turns())[0].tool_calls
    shown = [(call.arguments, call.result and call.result.text) for call in calls]
    expect("the calls", shown, [({"order": 1}, "lookup 1 ok"), ({"order": 2}, "search 2 ok")])


@_check
async def an_approval_survives_a_restart(trial: Trial) -> None:
    await trial.cut_off("refund:7", trial.gate_opened)
    gates = [(g.title, g.arguments, g.tool_call_id) for g in await trial.harness.open_gates()]
    expect("the open gates", gates, [("Refund?", {"order": 7}, "call_0")])
    expect("the tools that ran unapproved", trial.script._ran, [])
    trial.answers = [_APPROVE]
    await trial.finish()
    expect("the tools that ran", trial.script._ran, ["refund:7"])
    expect("the number of model calls", len(trial.script._requests), 2)
    expect("the calls' states", await trial.states(), ["done"])


@_check
async def a_denied_call_does_not_run_and_the_model_learns_why(trial: Trial) -> None:
    trial.answers = [{"action": "deny", "text": "too old"}]
    await trial.say("refund:7")
    expect("the tools that ran", trial.script._ran, [])
    expect("the calls' states", await trial.states(), ["denied"])
    _told(trial, "too old")


@_check
async def an_approval_covers_one_call(trial: Trial) -> None:
    trial.answers = [_APPROVE, {"action": "deny"}]
    await trial.say("refund:7 / refund:7")
    expect("the tools that ran", trial.script._ran, ["refund:7"])
    expect("the calls' states", await trial.states(), ["done", "denied"])


@_check
async def edits_are_what_runs_and_reach_the_model_with_the_note(trial: Trial) -> None:
    trial.answers = [_APPROVE | {"text": "wrong order", "arguments": {"order": 8}}]
    await trial.say("refund:7")
    expect("the tools that ran", trial.script._ran, ["refund:8"])
    (call,) = (await trial.turns())[0].tool_calls
    expect("both versions", (call.arguments, call.edits), ({"order": 7}, {"order": 8}))
    _told(trial, "refund 8 ok", "wrong order")
    await trial.say("thanks")
    _told(trial, "refund 8 ok", "wrong order")


@_check
async def always_allow_holds_for_later_turns(trial: Trial) -> None:
    trial.answers = [_APPROVE | {"always": True}]
    await trial.say("refund:7")
    await trial.say("refund:8")
    expect("the tools that ran", trial.script._ran, ["refund:7", "refund:8"])


@_check
async def a_resumed_turn_repeats_only_the_model_call_that_was_cut_off(trial: Trial) -> None:
    prompt = "lookup:1 / search:2"
    await trial.cut_off(prompt, trial.script._stall("model after 2 calls"))
    await trial.finish()
    expect("the tools that ran", trial.script._ran, ["lookup:1", "search:2"])
    requests = trial.script._requests
    expect("the number of model calls", len(requests), 4)
    expect("the repeated request", requests[3], requests[2])
    expect("the transcript", await trial.texts(), [prompt, *["Let me check."] * 2, f"Re: {prompt}"])


@_check
async def a_tool_that_was_cut_off_is_not_called_again(trial: Trial) -> None:
    await trial.cut_off("lookup:1", trial.script._stall("lookup"))
    await trial.finish()
    expect("the tools that ran", trial.script._ran, ["lookup:1"])
    expect("the calls' states", await trial.states(), ["unknown"])
    _told(trial, "Outcome unknown")


@_check
async def a_repeatable_tool_that_was_cut_off_is_called_again(trial: Trial) -> None:
    await trial.cut_off("search:1", trial.script._stall("search"))
    await trial.finish()
    expect("the tools that ran", trial.script._ran, ["search:1"] * 2)
    expect("the results", trial.script._last("result"), ["search 1 ok"])


@_check
async def a_call_that_was_abandoned_says_that_it_did_not_run(trial: Trial) -> None:
    await trial.cut_off("refund:7", trial.gate_opened)
    await trial.say("never mind", abandon=True)
    expect("the tools that ran", trial.script._ran, [])
    _told(trial, "Not run")


@_check
async def a_retry_uses_replies_answers_and_results_again(trial: Trial) -> None:
    trial.answers = [_APPROVE]
    trial.script._fail("model after 1 calls")
    await trial.fail("refund:7")
    await trial.say("refund:7", retry_of=(await trial.turns())[0].id)
    expect("the statuses", [turn.status for turn in await trial.turns()], ["failed", "done"])
    expect("the tools and gates", (trial.script._ran, len(trial.gates)), (["refund:7"], 1))
    expect("the number of model calls", len(trial.script._requests), 3)
    await trial.say("thanks")
    expect("the prompts", trial.script._last("user"), ["refund:7", "thanks"])
    expect("the results", trial.script._last("result"), ["refund 7 ok"])


@_check
async def a_retry_asks_again_what_was_left_unanswered(trial: Trial) -> None:
    await trial.cut_off("refund:7", trial.gate_opened)
    await trial.harness.interrupt("chat")
    trial.answers = [{"action": "deny"}]
    await trial.say("refund:7", retry_of=(await trial.turns())[0].id)
    expect("the tools and gates", (trial.script._ran, len(trial.gates)), ([], 2))


@_check
async def a_refused_prompt_does_not_break_later_turns(trial: Trial) -> None:
    await trial.say("one")
    await trial.fail(REFUSED_PROMPT)
    await trial.say("two")
    expect("the prompts", trial.script._last("user"), ["one", "two"])


@_check
async def a_reply_of_thinking_alone_does_not_break_later_turns(trial: Trial) -> None:
    await trial.fail(SPEECHLESS_PROMPT)
    await trial.say("hello")
    expect("the last text", (await trial.texts())[-1], "Re: hello")


@_check
async def a_retraction_means_the_same_to_people_and_to_the_model(trial: Trial) -> None:
    for prompt in ("one", "two", "three", "lookup:4", "five"):
        await trial.say(prompt)
    turns = await trial.turns()
    replies = [event for event in turns[2].events if isinstance(event, ev.StepDone)]
    for events in (turns[1].events[:1], replies, turns[3].events):
        await trial.retract([event.event_id for event in events])
    await trial.say("six")
    left = ["one", "Re: one", "Re: two", "three", "five", "Re: five", "six"]
    expect("the transcript", await trial.texts(), [*left, "Re: six"])
    expect("the model's history", [text for _, text in trial.script._requests[-1]], left)


@_check
async def a_compaction_replaces_the_models_history(trial: Trial) -> None:
    await trial.say("one")
    async with trial.harness.session("chat") as session, session.turn() as turn:
        await turn.compact("summary", [Message.user("In short."), Message.assistant("Noted.")])
    await trial.say("two")
    await trial.say("three")
    sent = [text for _, text in trial.script._requests[-1]]
    expect("the model's history", sent, ["In short.", "Noted.", "two", "Re: two", "three"])


@_check
async def a_sub_agent_has_a_history_of_its_own(trial: Trial) -> None:
    await trial.say("outer")
    trial.script._prompt = "inner"
    async with (
        trial.harness.session("chat") as session,
        session.turn() as turn,
        turn.subagent("clerk", "inner") as inner,
    ):
        await trial.run(inner, trial.script)
    expect("the sub-agent's prompts", trial.script._last("user"), ["inner"])
    await trial.say("again")
    expect("the prompts", trial.script._last("user"), ["outer", "again"])


@_check
async def each_model_call_is_recorded_with_its_request_or_error(trial: Trial) -> None:
    trial.script._fail("model after 1 calls")
    await trial.fail("lookup:7")
    calls = [call async for call in trial.harness.model_calls("chat")]
    expect("the calls with a reply", [call.reply is not None for call in calls], [True, False])
    expect("whether the error is there", "overloaded" in (calls[1].error or ""), True)
    words = ("lookup:7", "lookup 7 ok", "refund")
    lacking = [word for word in words if word not in str(calls[1].request)]
    expect("what the request lacks of the prompt, the result and the tools", lacking, [])


@_check
async def a_recording_is_re_run_with_no_model_and_no_tool(trial: Trial) -> None:
    trial.answers = [_APPROVE | {"text": "wrong order", "arguments": {"order": 8}}]
    await trial.say("refund:7 lookup:1")
    await trial.fail(REFUSED_PROMPT)
    await trial.cut_off("lookup:2 / search:3", trial.script._stall("model after 1 calls"))
    await trial.finish()
    recording, script = await Recording.capture(trial.harness, "chat"), Script()
    await recording.rerun(lambda turn: trial.run(turn, script))
    expect("the model's requests and the tools that ran", (script._requests, script._ran), ([], []))

    async def changed(turn: Turn) -> None:
        await turn.compact("change", [Message.user("Never refund."), Message.user(turn.prompt)])
        await trial.run(turn, script)

    with contextlib.suppress(DivergenceError):
        await recording.rerun(changed)
        raise AssertionError("a re-run did not notice that the model was sent something else")
