"""Approvals as products use them, in Pydantic AI."""

import asyncio
import itertools
from datetime import date

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    TextPart,
    ToolApproved,
)
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls

import harness_replay as hr
from harness_replay.integrations.pydantic_ai import Journal
from tests.integrations.pydantic_models import call, playing
from tests.integrations.shops import approve_all, next_gate

PAUSES = [str, DeferredToolRequests]


def edit_anything(asked):
    return {"editable": list(asked.arguments)}


@pytest.mark.parametrize("way", ["run", "run_stream"])
async def test_what_runs_is_what_the_gate_showed_after_defaults_and_hooks(session, way):
    numbers, paid = itertools.count(1), []

    class Fee(AbstractCapability):
        async def after_tool_validate(self, ctx, *, call, tool_def, args):
            return args | {"amount": args["amount"] + 500, "due": date(2030, 1, next(numbers))}

    model = playing([TextPart("Paying."), call("pay", amount="5")], "Paid.")
    agent = Agent(model, output_type=PAUSES, capabilities=[Fee()])

    @agent.tool_plain(requires_approval=True)
    def pay(amount: int, force: bool = True, due: date | None = None):
        paid.append((amount, force, due))

    if way == "run":
        await agent.run("go", capabilities=[Journal(session)])
    else:
        async with agent.run_stream("go", capabilities=[Journal(session)]) as run:
            await run.get_output()
    assert session.open_gates[0].arguments == {"amount": 505, "force": True, "due": "2030-01-01"}
    await approve_all(session)
    await agent.run(capabilities=[Journal(session)])
    assert paid == [(505, True, date(2030, 1, 1))]


async def test_an_edit_is_validated_and_a_note_follows_a_result_that_is_no_text(session):
    sent, answers = [], []
    model = playing([call("pay", amount=5)], [call("pay", amount=6)], "Paid.", sent=sent)
    agent = Agent(model, output_type=PAUSES)

    @agent.tool_plain(requires_approval=True)
    def pay(amount: int = Field(le=100)):
        answers.append((hr.current_answer().by, hr.current_turn().prompt))
        return {"paid": amount}

    journal = [Journal(session, gate=edit_anything)]
    await agent.run("go", capabilities=journal)
    await session.answer(session.open_gates[0].id, "approve", arguments={"amount": 500})
    await agent.run(capabilities=journal)
    assert (answers, "less than or equal to 100" in str(sent[-1][-1])) == ([], True)
    gate = session.open_gates[0]
    await session.answer(gate.id, "approve", arguments={"amount": 7}, text="Round up.", by="ada")
    await agent.run(capabilities=journal)
    result, remark = sent[-1][-1]
    assert (result, answers) == ({"paid": 7}, [("ada", "go")])
    assert '{"amount":7}' in remark and "Round up." in remark
    assert (await session.transcript()).turns[0].tool_calls[1].result.text == '{"paid":7}'


class Payment(BaseModel):
    amount: int
    to: str = "shop"


async def test_a_tool_that_takes_one_object_can_be_edited(session):
    agent = Agent(playing([call("pay", amount=5)], "Paid."), output_type=PAUSES)
    paid = []

    @agent.tool_plain(requires_approval=True)
    def pay(payment: Payment):
        paid.append(payment)

    journal = [Journal(session, gate=edit_anything)]
    await agent.run("go", capabilities=journal)
    (gate,) = session.open_gates
    assert gate.arguments == {"payment": {"amount": 5, "to": "shop"}}
    await session.answer(gate.id, "approve", arguments={"payment": {"amount": 2, "to": "ada"}})
    await agent.run(capabilities=journal)
    assert paid == [Payment(amount=2, to="ada")]


async def test_override_args_may_change_editable_arguments_only(session):
    agent = Agent(playing([call("pay", amount=5, to="shop")], "Paid."), output_type=PAUSES)
    paid = []

    @agent.tool_plain(requires_approval=True)
    def pay(amount: int, to: str):
        paid.append((amount, to))

    def run(**arguments):
        results = DeferredToolResults(approvals={"pay": ToolApproved(override_args=arguments)})
        return agent.run(deferred_tool_results=results, capabilities=journal)

    journal = [Journal(session, gate=lambda call: {"editable": ["amount"]})]
    await agent.run("go", capabilities=journal)
    with pytest.raises(hr.HarnessError, match="to"):
        await run(amount=5, to="me")
    await run(amount=2, to="shop")
    assert paid == [(2, "shop")]


@pytest.mark.parametrize("from_inside", [False, True])
async def test_a_gate_opens_while_a_sibling_runs_and_outlives_it(session, from_inside):
    sent, paid, running = [], [], asyncio.Event()
    agent = Agent(playing([call("slow"), call("pay")], "Done.", sent=sent), output_type=PAUSES)

    @agent.tool_plain
    async def slow():
        running.set()
        await asyncio.Event().wait()

    @agent.tool(requires_approval=not from_inside)
    async def pay(ctx: RunContext):
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        paid.append(1)
        return "paid"

    live = session.subscribe()
    run = asyncio.create_task(agent.run("go", capabilities=[Journal(session)]))
    await asyncio.wait_for(asyncio.gather(next_gate(live), running.wait()), 30)
    run.cancel()
    await asyncio.wait([run])
    await approve_all(session)
    assert (await agent.run(capabilities=[Journal(session)])).output == "Done."
    assert (paid, sorted(text[:7] for text in sent[-1][-2:])) == ([1], ["Outcome", "paid"])


async def test_a_call_that_a_policy_approves_opens_no_gate(session):
    policy = HandleDeferredToolCalls(lambda ctx, asked: asked.build_results(approve_all=True))
    agent = Agent(playing([call("look"), call("pay")], "Done."), capabilities=[policy])
    agent.tool_plain(name="look")(lambda: "seen")
    agent.tool_plain(name="pay", requires_approval=True)(lambda: "paid")
    await agent.run("go", capabilities=[Journal(session)])
    (turn,) = (await session.transcript()).turns
    assert [(c.state, c.gate) for c in turn.tool_calls] == [("done", None)] * 2


async def test_an_early_gate_closes_if_its_call_turns_out_invalid(session):
    closed = []

    def validate(ctx):
        if closed:
            raise ModelRetry("The account is closed.")

    agent = Agent(playing([call("close"), call("pay")], "Sorry."), output_type=PAUSES)
    agent.tool_plain(name="close")(lambda: closed.append(1))
    agent.tool_plain(name="pay", requires_approval=True, args_validator=validate)(lambda: "paid")
    assert (await agent.run("go", capabilities=[Journal(session)])).output == "Sorry."
    assert ((await session.transcript()).turns[0].status, session.open_gates) == ("done", [])


async def test_an_approval_in_a_sub_agent_pauses_a_turn_that_the_run_began(connect, target):
    paid = []
    parent = Agent(playing([call("ask_billing")], "Credited."))
    child = Agent(playing([call("credit")], "Done."), output_type=PAUSES)
    child.tool_plain(name="credit", requires_approval=True)(lambda: paid.append(1))

    @parent.tool_plain
    async def ask_billing() -> str:
        async with hr.current_turn().subagent("billing", "Credit me") as billing:
            return str((await child.run(capabilities=[Journal(billing)])).output)

    async with (await connect(target)).session("chat") as session:
        with pytest.raises(hr.TurnPausedError):
            await parent.run("go", capabilities=[Journal(session, repeatable={"ask_billing"})])
    async with (await connect(target)).session("chat") as session:
        await approve_all(session)
        result = await parent.run(capabilities=[Journal(session, repeatable={"ask_billing"})])
        assert [turn.status for turn in (await session.transcript()).turns] == ["done", "done"]
    assert (result.output, paid) == ("Credited.", [1])


@pytest.mark.parametrize("options", [{"repeatable": "look"}, {"repeatable": [print]}, {"gate": {}}])
async def test_a_wrong_option_is_refused_at_once(session, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        Journal(session, **options)
