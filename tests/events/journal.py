"""Short ways to write events, and a state machine that numbers them."""

import harness_replay as hr
from harness_replay.events.turns import TurnMachine


def at(turn_id="t", loop_id="main"):
    return {"turn_id": turn_id, "loop_id": loop_id}


class Machine(TurnMachine):
    def __init__(self, *events):
        super().__init__()
        self.feed(*events)

    def feed(self, *events):
        """Gives the changes of the last event."""
        changes = []
        for event in events:
            seq = None if isinstance(event, hr.EphemeralEvent) else self.last_seq + 1
            changes = self.apply(hr.Delivery(event, seq))
        return changes

    @property
    def calls(self):
        return [call for turn in self.turns for call in turn.tool_calls]

    @property
    def states(self):
        return [call.state for call in self.calls]

    @property
    def results(self):
        return [call.result and call.result.text for call in self.calls]


def started(turn_id="t", loop_id="main", **fields):
    return hr.TurnStarted(message=hr.Message.user("hi"), **at(turn_id, loop_id), **fields)


def step(*messages, **fields):
    return hr.StepDone(messages=list(messages), **(at() | fields))


def asks(*names, call_id="c"):
    """A reply whose calls all have the same id."""
    return hr.Message("assistant", [hr.ToolCallBlock(call_id, name, {"n": 1}) for name in names])


def result(text="ok", call_id="c", is_error=False):
    return hr.Message("tool", [hr.ToolResultBlock(call_id, [hr.TextBlock(text)], is_error)])


def runs(key="k", name="a", call_id="c", **place):
    return hr.ToolStarted(key=key, name=name, tool_call_id=call_id, **(at() | place))


def ends(key="k", outcome="done", **fields):
    return hr.ToolFinished(key=key, outcome=outcome, **(at() | fields))


def opens(gate_id="g", call_id="c", key=None, turn_id="t", **fields):
    place = at(turn_id)
    gate = hr.Gate(
        id=gate_id, key=key or gate_id, session_id="s", tool_call_id=call_id, **place, **fields
    )
    return hr.GateOpened(gate=gate, **place)


def closes(action="approve", gate_id="g", **fields):
    return hr.GateResolved(gate_id=gate_id, action=action, **(at() | fields))


def retracts(*events):
    return hr.MessagesRetracted(event_ids=[event.event_id for event in events])
