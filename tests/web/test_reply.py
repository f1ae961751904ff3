"""The text of an AI SDK reply, wherever a client joins or goes on."""

import random

import harness_replay as hr
from harness_replay.web.chat.client_copy import ClientCopy
from harness_replay.web.chat.ui_messages import STEP_START, ReplyParts
from harness_replay.web.conversation.exchanges import Conversation

PLACE = {"loop_id": "main", "turn_id": "t"}


def token(text, offset=0, step="s"):
    return hr.TokenDelta(text=text, offset=offset, step_id=step, **PLACE)


def stored(*texts, step="s", key=None):
    message = hr.Message("assistant", [hr.TextBlock(text) for text in texts])
    return hr.StepDone(messages=[message], step_id=step, key=key, **PLACE)


def texts_of(events, known=()):
    """The text parts that a client which has `known` adds."""
    copy = ClientCopy(p for text in known for p in (STEP_START, {"type": "text", "text": text}))
    conversation, rendered, parts = Conversation(), ReplyParts(), {}
    for seq, event in enumerate(events, 1):
        conversation.apply(
            hr.Delivery(event, None if isinstance(event, hr.EphemeralEvent) else seq)
        )
        for chunk in copy.update(rendered.of(conversation.exchanges[0])):
            if chunk["type"] == "text-delta":
                parts[chunk["id"]] = parts.get(chunk["id"], "") + chunk["delta"]
    return list(parts.values())


def test_going_on_from_any_point_sends_exactly_the_rest():
    rng = random.Random(5)
    for _ in range(200):
        # Few letters, so that steps repeat each other.
        steps = ["".join(rng.choices("a b", k=rng.randint(1, 4))) for _ in range(4)]
        live = []
        for n, text in enumerate(steps):
            live += [token(c, at, str(n)) for at, c in enumerate(text[: rng.randint(0, 4)])]
            live.append(stored(text, step=str(n)))
        assert texts_of(live) == steps
        cut = rng.randrange(len(live))
        # Of what came before the second connection, only steps and the open draft are replayed.
        join = rng.randrange(cut, len(live))
        last_step = max((n for n in range(join) if isinstance(live[n], hr.StepDone)), default=0)
        replay = [e for e in live[:last_step] if isinstance(e, hr.StepDone)] + live[last_step:]
        known = texts_of(live[:cut])
        assert "".join(known + texts_of(replay, known)) == "".join(steps)


def test_a_step_that_differs_from_its_draft():
    assert texts_of([token("Hi. "), stored("Hi.")]) == ["Hi. "]
    assert texts_of([token("AB"), stored("A", "B", "C")]) == ["ABC"]
    assert texts_of([token("Draft"), stored("Other")]) == ["Draft", "Other"]


def test_a_resumed_turn_streams_again_once_it_is_past_its_stored_steps():
    events = [stored("Intro.", key="intro"), hr.TurnPaused(**PLACE), hr.TurnResumed(**PLACE)]
    events += [token("Another intro.", step="2"), hr.DraftDiscarded(step_id="2", **PLACE)]
    assert texts_of([*events, token("New", step="3")], ["Intro."]) == ["New"]
