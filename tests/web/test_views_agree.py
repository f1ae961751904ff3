"""Over random journals, the transcript, a model's history and the chat agree about every call."""

import random
from collections import Counter

import msgspec
import pytest

import harness_replay as hr
from harness_replay.events.history import HistoryKind, ModelHistory
from harness_replay.journal.encoding import to_json
from harness_replay.web.chat.ui_messages import messages_of
from harness_replay.web.conversation.exchanges import Conversation

# Providers send empty ids, and the same id again and again.
CALL_IDS = ["", "call_0", "call_0", "b"]


class Journal:
    """Events in any order that the types allow, not only those that a careful agent stores."""

    def __init__(self, seed):
        self.rng, self.events, self.place = random.Random(seed), [], {}
        self.gates, self.running, self.calls = [], [], 0
        moves = [self.request] * 3 + [self.ask, self.answer, self.start, self.finish] * 2
        moves += [self.result] * 3 + [self.pause, self.retract]
        for number in range(self.rng.randint(1, 3)):
            self.begin(f"t{number}")
            for _ in range(self.rng.randint(0, 16)):
                self.rng.choice(moves)()
            self.end()

    def add(self, kind, **fields):
        self.events.append(kind(**self.place, **fields))

    def step(self, *messages):
        self.add(hr.StepDone, messages=list(messages), step_id=f"s{len(self.events)}")

    def call_id(self):
        return self.rng.choice(CALL_IDS)

    def begin(self, turn_id):
        retried = isinstance(self.events and self.events[-1], hr.TurnFailed)
        retry_of = self.place["turn_id"] if retried and self.rng.random() < 0.7 else None
        self.place = {"loop_id": "main", "turn_id": turn_id}
        self.add(hr.TurnStarted, message=hr.Message.user("Go."), retry_of=retry_of)

    def end(self):
        for gate in self.gates:
            self.add(hr.GateResolved, gate_id=gate.id, reason="interrupted")
        self.gates, self.running = [], []
        self.add(self.rng.choice([hr.TurnDone, hr.TurnFailed, hr.TurnInterrupted]))

    def request(self):
        numbers = range(self.calls, self.calls + self.rng.randint(1, 3))
        self.calls = numbers.stop
        calls = [hr.ToolCallBlock(self.call_id(), "tool", {"n": n}) for n in numbers]
        self.step(hr.Message("assistant", calls))

    def ask(self):
        name, actions = f"g{len(self.events)}", ("approve", self.rng.choice(["deny", "reject"]))
        fields = {"id": name, "key": name, "session_id": "s", "actions": actions, **self.place}
        self.gates.append(hr.Gate(**fields, tool_call_id=self.call_id()))
        self.add(hr.GateOpened, gate=self.gates[-1])

    def answer(self):
        if self.gates:
            gate = self.gates.pop(self.rng.randrange(len(self.gates)))
            action = self.rng.choice([*gate.actions, "approve", None])
            reason = "answered" if action else "expired"
            self.add(hr.GateResolved, gate_id=gate.id, action=action, reason=reason)

    def start(self):
        self.running.append(f"k{len(self.events)}")
        self.add(hr.ToolStarted, key=self.running[-1], name="tool", tool_call_id=self.call_id())

    def finish(self):
        if self.running:
            key = self.running.pop(self.rng.randrange(len(self.running)))
            outcome = self.rng.choice(["done", "done", "failed", "unknown"])
            self.add(hr.ToolFinished, key=key, outcome=outcome)

    def result(self):
        text, failed = f"result {len(self.events)}", self.rng.random() < 0.2
        self.step(hr.Message.tool_result(self.call_id(), text, is_error=failed))

    def pause(self):
        self.add(hr.TurnPaused)
        self.add(hr.TurnResumed)

    def retract(self):
        if steps := [event for event in self.events if isinstance(event, hr.StepDone)]:
            self.add(hr.MessagesRetracted, event_ids=[self.rng.choice(steps).event_id])


def results_by_call(messages):
    """Each call is followed by its own result, and no result stands alone."""
    blocks = [block for message in messages for block in message.blocks]
    calls = [block for block in blocks if isinstance(block, hr.ToolCallBlock)]
    results = [block for block in blocks if isinstance(block, hr.ToolResultBlock)]
    assert [call.id for call in calls] == [result.tool_call_id for result in results]
    return {call.arguments["n"]: result for call, result in zip(calls, results, strict=True)}


def chat_parts(deliveries):
    conversation = Conversation()
    for delivery in deliveries:
        conversation.apply(delivery)
    messages = [message for exchange in conversation.shown() for message in messages_of(exchange)]
    return [part for m in msgspec.json.decode(to_json(messages)) for part in m["parts"]]


@pytest.mark.parametrize("first_seed", range(0, 1500, 500))
def test_every_view_says_the_same_of_every_call(first_seed):
    states = Counter()
    for seed in range(first_seed, first_seed + 500):
        deliveries = [hr.Delivery(event, seq) for seq, event in enumerate(Journal(seed).events, 1)]
        transcript = hr.Transcript(deliveries)
        shown = results_by_call(transcript.messages())
        assert results_by_call(ModelHistory(HistoryKind("main"), deliveries).messages()) == shown
        parts = [part for part in chat_parts(deliveries) if "n" in part.get("input", ())]
        by_call = {part["input"]["n"]: part for part in parts}
        assert len(by_call) == len(parts), seed
        calls = [call for turn in transcript.turns for call in turn.tool_calls if call.arguments]
        for call in (call for call in calls if call.arguments["n"] in shown):
            part, told = by_call[call.arguments["n"]], shown[call.arguments["n"]].text
            states[call.state] += 1
            assert told == (call.result.text if call.result else call.explanation), seed
            # A call's second gate has a part of its own.
            has_its_gate = call.gate and part.get("approval", {}).get("id") == call.gate.id
            if call.state == "done":
                assert part["output"] == (call.result and told), seed
            elif call.state == "denied" and has_its_gate:
                assert part["state"] == "output-denied", seed
            else:
                assert part["errorText"] in (told, call.explanation), seed
            if has_its_gate:
                assert part["approval"]["approved"] is call.answer.approved, seed
    ends = {"done", "failed", "unknown", "denied", "expired", "interrupted", "never_started"}
    assert set(states) == ends
