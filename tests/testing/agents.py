"""A plain agent whose every part a test can change, and a scripted model for it."""

import asyncio
import itertools
from dataclasses import dataclass, field

import harness_replay as hr


class OverloadedError(Exception):
    def __init__(self, status):
        super().__init__(f"the provider answered {status}")
        self.status = status


def calls(*named):
    blocks = [hr.ToolCallBlock(f"call_{n}", name, args) for n, (name, args) in enumerate(named)]
    return hr.Message("assistant", blocks)


def tools():
    return [
        {"name": "lookup", "description": "Find an order."},
        {"name": "refund", "description": "Pay an order back."},
        {"name": "cancel", "description": "Stop an order."},
    ]


@dataclass
class Shop:
    replies: list = field(default_factory=list)
    system: str = "You help with orders.\nAsk before you refund."
    tools: list = field(default_factory=tools)
    temperature: float = 0.2
    window: int | None = None
    asks: bool = True
    scale: int = 1
    ran: list = field(default_factory=list)
    turns: int = 0

    async def model(self, request):
        self.ran.append("model")
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        message = hr.Message.assistant(reply) if isinstance(reply, str) else reply
        return hr.ModelReply(message, "small-1", hr.Usage(input_tokens=1200, output_tokens=30))

    async def lookup(self, order):
        self.ran.append("lookup")
        if order == 404:
            raise KeyError(order)
        return f"Order {order} cost 40."

    async def refund(self, order, amount):
        self.ran.append("refund")
        return f"Paid {amount} back for order {order}."

    async def reply(self, turn, key):
        request = {
            "system": self.system,
            "tools": self.tools,
            "temperature": self.temperature,
            "messages": await turn.history(limit=self.window),
        }
        return await turn.model(key, self.model, request)

    async def __call__(self, turn):
        self.turns += 1
        for n in itertools.count():
            reply = await self.reply(turn, f"reply-{n}")
            wanted = [block for block in reply.blocks if isinstance(block, hr.ToolCallBlock)]
            if not wanted:
                return
            for call in wanted:
                await self.run(turn, f"{n}-{call.id}", call)

    async def run(self, turn, key, call):
        arguments, result = call.arguments, None
        if call.name == "refund":
            arguments = arguments | {"amount": arguments["amount"] * self.scale}
            if self.asks:
                answer = await turn.ask(
                    f"ask-{key}",
                    "Refund?",
                    tool_call_id=call.id,
                    arguments=arguments,
                    editable=["amount"],
                )
                arguments, result = answer.arguments, None if answer.approved else "Denied."
        else:
            arguments = {"order": arguments["order"] * self.scale}
        try:
            tool = getattr(self, call.name)
            result = result or await turn.once(
                f"run-{key}", tool, tool_call_id=call.id, **arguments
            )
        except (KeyError, hr.OutcomeUnknownError, hr.ToolFailedError) as error:
            result = f"{type(error).__name__}: {error}"
        await turn.step(hr.Message.tool_result(call.id, result), key=f"result-{key}")


async def converse(session, agent, prompt, *answers, **options):
    """One turn. Each of `answers` is an action, or the approver's edits."""

    async def answer():
        left = list(answers)
        async for event, _ in subscription:
            if isinstance(event, hr.GateOpened) and left:
                given = left.pop(0)
                edits = given if isinstance(given, dict) else None
                await session.answer(event.gate.id, "approve" if edits else given, arguments=edits)

    async with session.subscribe() as subscription:
        answering = asyncio.create_task(answer())
        try:
            async with session.turn(prompt, **options) as turn:
                await agent(turn)
        finally:
            answering.cancel()


async def record_refunds(harness, session_id="chat"):
    """Three turns: a refund with an edit, a failed lookup and a denial, and thanks."""
    shop = Shop(
        [
            calls(("lookup", {"order": 7})),
            calls(("refund", {"order": 7, "amount": 40})),
            "Refunded.",
            calls(("lookup", {"order": 404}), ("refund", {"order": 8, "amount": 5})),
            "I could not.",
            "You are welcome.",
        ]
    )
    async with harness.session(session_id) as session:
        await converse(session, shop, "Refund order 7", {"amount": 25})
        await converse(session, shop, "And the others", "deny")
        await converse(session, shop, "Thanks")
