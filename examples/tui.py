"""A terminal chat that holds nothing but an adapter. Kill it, start it again, and carry on.

python examples/tui.py [DIRECTORY]    (needs `pip install textual`)

The agent is a script, so no key is needed. Ask it to refund an order.
"""

import asyncio
import contextlib
import re
import sys
from collections.abc import Iterator

from rich.table import Table
from rich.text import Text
from textual import on
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Button, Footer, Input, Static

import harness_replay as hr

SESSION = "chat"
LABEL_CELLS = 7

# Control characters, and those that reorder the text around them.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


async def refund(order: str) -> str:
    await asyncio.sleep(0.3)
    return f"Order {order} is refunded."


async def say(turn: hr.Turn, text: str, key: str) -> None:
    for word in re.findall(r"\s*\S+", text):
        turn.delta(word)
        await asyncio.sleep(0.04)
    await turn.step(text, key=key)


async def agent(turn: hr.Turn) -> None:
    """After a restart it runs again from the top, and its keys keep it from repeating itself."""
    order = re.search(r"\d+", turn.prompt)
    if order is None:
        await say(turn, "I can refund an order. Which number is it?", key="help")
        return
    if not turn.resumed:
        await say(turn, f"Order {order[0]} was paid in full, so I can refund it.", key="intro")
    answer = await turn.ask("refund", f"Refund order {order[0]}?", "$40 goes back to the card.")
    reply = "I left the order as it is."
    if answer.action == "approve":
        try:
            reply = await turn.once("refund", refund, order[0])
        except hr.OutcomeUnknownError:
            reply = "I was stopped during the refund. Check the order before you ask again."
    await say(turn, reply, key="outro")


def plain(text: str, style: str = "") -> Text:
    """Stored text is shown as it is: never as markup, and never as a command to the terminal."""
    return Text(_ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text), style)


def lines_of(turn: hr.TranscriptTurn) -> Iterator[tuple[str, str, str]]:
    """Label, text and style. A running turn looks like a paused one, as it is after a restart."""
    titles = {}
    for event in turn.events:
        match event:
            case hr.TurnStarted(message=hr.Message() as message):
                yield "you", message.text, "bold cyan"
            case hr.StepDone():
                yield from (("agent", m.text, "bold green") for m in event.messages if m.text)
            case hr.GateOpened():
                titles[event.gate.id] = event.gate.title
            case hr.GateResolved():
                verdict = event.action or event.reason
                yield "asked", f"{titles.get(event.gate_id, '')} {verdict}", "yellow"
            case hr.ToolFinished():
                yield "tool", f"{event.key}: {event.outcome}", "magenta"
            case hr.TurnInterrupted():
                yield "ended", event.reason, "red"
            case hr.TurnFailed():
                yield "failed", event.error, "red"
    if turn.draft:
        yield "agent", f"{turn.draft}▌", "bold green"


def drawing_of(turn: hr.TranscriptTurn) -> Table:
    table = Table.grid()
    table.add_column(width=LABEL_CELLS)
    table.add_column(overflow="fold")
    for label, text, style in lines_of(turn):
        table.add_row(Text(label, style), plain(text))
    return table


class Chat(App[None]):
    CSS = """
    #turns { padding: 1 2 0 2; }
    #turns > Static { margin-bottom: 1; }
    #gate { height: auto; margin: 0 1; padding: 0 1; border: round $warning; }
    #question { width: 1fr; }
    #gate > Button { margin-left: 1; }
    """
    BINDINGS = [
        Binding("ctrl+y", "answer('approve')", "Approve", priority=True),
        Binding("ctrl+n", "answer('deny')", "Deny", priority=True),
        Binding("escape", "interrupt", "Interrupt"),
        Binding("ctrl+q", "quit", "Quit", priority=True),
    ]
    AUTO_FOCUS = "Input"
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, adapter: hr.Adapter) -> None:
        super().__init__()
        self.adapter = adapter
        self._turns: dict[str | None, Static] = {}
        self._gate: hr.Gate | None = None

    def compose(self) -> ComposeResult:
        yield VerticalScroll(id="turns")
        with Horizontal(id="gate"):
            yield Static(id="question")
            yield Button("Approve", "success", name="approve", id="approve")
            yield Button("Deny", "error", name="deny", id="deny")
        yield Input(placeholder="Refund order 7")
        yield Footer()

    def on_mount(self) -> None:
        self.query_one("#turns").anchor()
        self._draw(self.adapter.transcript.turns)
        self.run_worker(self._follow())
        for turn in self.adapter.transcript.turns:
            if turn.status == "paused" and turn.parent_turn_id is None:
                self.run_worker(self._run_agent(self.adapter.session.resume(turn.id)))

    @on(Input.Submitted)
    def _send(self, submitted: Input.Submitted) -> None:
        if prompt := submitted.value.strip():
            self.run_worker(self._run_agent(self.adapter.session.turn(prompt)))

    @on(Button.Pressed)
    async def _press(self, pressed: Button.Pressed) -> None:
        self.query_one(Input).focus()
        await self.action_answer(pressed.button.name or "")

    async def action_answer(self, action: str) -> None:
        """The gate on the screen, and no other."""
        if self._gate is not None:
            with self._showing_errors():
                await self.adapter.answer(self._gate.id, action, by="tui")

    async def action_interrupt(self) -> None:
        with self._showing_errors():
            await self.adapter.session.interrupt(by="tui")

    async def _run_agent(self, turn: hr.Turn) -> None:
        with self._showing_errors(), contextlib.suppress(hr.TurnInterruptedError):
            async with turn:
                box = self.query_one(Input)
                # Only now is the prompt durable. One that is refused stays in the box.
                if not turn.resumed and box.value.strip() == turn.prompt:
                    box.clear()
                await agent(turn)

    async def _follow(self) -> None:
        """The adapter has folded each delivery already, so all that is left is to draw."""
        try:
            async with self.adapter.subscribe() as stream:
                while batch := await stream.next_batch():
                    changed = {event.turn_id for event, _ in batch}
                    self._draw([t for t in self.adapter.transcript.turns if t.id in changed])
        except hr.HarnessError as error:
            self.exit(return_code=1, message=plain(str(error)))

    def _draw(self, turns: list[hr.TranscriptTurn]) -> None:
        for turn in turns:
            if turn.id not in self._turns:
                self._turns[turn.id] = Static()
                self.query_one("#turns").mount(self._turns[turn.id])
            self._turns[turn.id].update(drawing_of(turn))
        self._gate = gate = next(iter(self.adapter.pending_gates.values()), None)
        self.query_one("#gate").display = gate is not None
        if gate is not None:
            question = Text("\n").join([plain(gate.title, "bold"), plain(gate.body)])
            self.query_one("#question", Static).update(question)

    @contextlib.contextmanager
    def _showing_errors(self) -> Iterator[None]:
        try:
            yield
        except (hr.TurnInProgressError, hr.TurnPausedError):
            self.notify("The agent is not done. Wait, answer it, or press Escape.")
        except hr.HarnessError as error:
            self.notify(plain(str(error)).plain, severity="error", markup=False)


async def main(directory: str) -> int:
    async with hr.connect(directory) as harness:
        session = await harness.session(SESSION, wait=1)
        async with await hr.Adapter.restore(session, harness.store) as adapter:
            chat = Chat(adapter)
            await chat.run_async()
    return chat.return_code or 0


if __name__ == "__main__":
    try:
        sys.exit(asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "sessions")))
    except hr.HarnessError as error:
        sys.exit(str(error))
