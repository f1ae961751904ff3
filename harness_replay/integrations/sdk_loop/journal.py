"""The four things that a loop of the application's own asks of the journal."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import harness_replay as hr
from harness_replay import seam
from harness_replay.integrations._stored import reading
from harness_replay.integrations.sdk_loop.dialect import Dialect, Item, as_json
from harness_replay.integrations.sdk_loop.history import history_for
from harness_replay.integrations.sdk_loop.notes import ADDED_KEY, REPLY_KEY, Added, Reply, Result
from harness_replay.integrations.sdk_loop.tools import Approve, Tool, Tools

Input = TypeVar("Input")
Response = TypeVar("Response")
ToolResult = TypeVar("ToolResult")

# These say how a request travels. The model is not given them.
_NOT_RECORDED = ("timeout", "stream", "stream_options")
_NOT_GIVEN = ("NotGiven", "Omit")


class _Call(NamedTuple):
    key: str
    value: Item


@dataclass
class _Progress:
    """How far one run of a turn's code has come. Keys are counted, so a later run finds them."""

    keys: set[str] = field(default_factory=set)
    # The calls that replies have asked for and that nobody has run.
    calls: list[_Call] = field(default_factory=list)
    done: list[_Call] = field(default_factory=list)

    def next_key(self, prefix: str) -> str:
        key = next(key for n in itertools.count() if (key := f"{prefix}{n}") not in self.keys)
        self.keys.add(key)
        return key


_progress: WeakKeyDictionary[hr.Turn, _Progress] = WeakKeyDictionary()


def _names(given: Iterable[str], option: str) -> frozenset[str]:
    """A copy, since a generator can be read only once."""
    if isinstance(given, str):
        raise TypeError(f"{option} takes a set of names, as in {option}={{{given!r}}}")
    if not isinstance(given, Iterable):
        raise TypeError(f"{option} takes a set of names, not {type(given).__name__}")
    names = list(given)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{option} takes the names of tools, not the functions")
    return frozenset(names)


class LoopJournal(Generic[Input, Response, ToolResult]):
    def __init__(
        self,
        turn: hr.Turn,
        dialect: Dialect,
        approve: Approve,
        repeatable: Collection[str],
        gate: seam.GateFunction | None,
        deadline: timedelta | None,
    ) -> None:
        if not isinstance(turn, hr.Turn):
            raise TypeError(
                f"a turn is needed, not {type(turn).__name__}; "
                "get one from a Worker, or with `async with session.turn(prompt) as turn`"
            )
        approve = approve if callable(approve) else _names(approve, "approve")
        repeatable = _names(repeatable, "repeatable")
        seam.check_deadline(deadline)
        self._turn = turn
        self._dialect = dialect
        self._tools = Tools(turn, dialect, approve, repeatable, gate, deadline)
        self._progress = _progress.setdefault(turn, _Progress())

    async def history(self, *, limit: int | None = None) -> list[Input]:
        """The conversation so far, with this turn's prompt, as the API takes it. It is a new list.

        Replies are exactly as the provider gave them, and each call is followed by its result or
        by what is known of it. With a `limit`, about that many of the last messages.
        """
        items: list[Any] = await history_for(self._turn, self._dialect, self._progress.keys, limit)
        return items

    async def create(self, **params: Any) -> Response:
        """The SDK's `create`, with the same parameters. It gives the whole reply and stores it.

        The text streams to the session's readers meanwhile, unless you pass `stream=False`. A
        resumed turn gets its stored replies in order, and calls the model only for the rest.
        """
        if params.get("stream"):
            raise TypeError("leave stream= out: the text streams to the session's readers anyway")
        params = {
            name: list(value) if isinstance(value, Iterator) else value
            for name, value in params.items()
            if type(value).__name__ not in _NOT_GIVEN
        }
        key = self._progress.next_key(REPLY_KEY)
        try:
            response = await self._reply(key, params)
        except BaseException:
            self._progress.keys.discard(key)  # The next call takes the place of this one.
            raise
        calls = enumerate(self._dialect.calls(response))
        self._progress.calls += (_Call(f"call-{n}-of-{key}", call) for n, call in calls)
        typed: Response = self._dialect.typed(as_json(response), params)
        return typed

    async def run_tool(self, call: object, tool: Tool | None) -> ToolResult:
        """Ask for approval if the call needs it, call `tool` at most once, and store its result.

        `call` is one of a reply's tool calls, and `tool` gets its arguments by name. It may return
        text, a list of the API's content parts, or any value for JSON. Gives the result as the API
        takes it. If the call is denied, `tool` raises or is None, or the arguments do not fit, the
        result tells the model so. If this is cancelled while the tool runs, its outcome is unknown.
        """
        key, value = self._take(as_json(call))
        result: Any = await self._tools.run(key, value, tool)
        return result  # type: ignore[no-any-return]

    async def add(self, item: Input) -> None:
        """Put a message of your own into the history, exactly as it is, with its cache marks.

        People see a user's or an assistant's message, but no instruction. A resumed turn does not
        add it again. If this is cancelled, call it again in a later run of the turn.
        """
        turn, dialect, value = self._turn, self._dialect, as_json(item)
        if not isinstance(value, dict):
            raise TypeError('pass one message, as in add({"role": "user", "content": "Hello"})')
        key = self._progress.next_key(ADDED_KEY)
        results, rest = dialect.split_results(value)
        for n, (call_id, result) in enumerate(results):
            shown = hr.Message("tool", [dialect.result_block(call_id, result)])
            exact = Result(api=dialect.name, value=result)
            await seam.store_step(turn, [shown], exact, key=f"result-{n}-of-{key}")
        if rest is not None:
            messages = filter(None, [dialect.to_public(rest)])
            await seam.store_step(turn, messages, Added(api=dialect.name, value=rest), key=key)

    async def _reply(self, key: str, params: dict[str, Any]) -> Item:
        dialect = self._dialect
        request = as_json({k: value for k, value in params.items() if k not in _NOT_RECORDED})
        claim = seam.ModelClaim(self._turn, key, request, exact=Reply)
        if (stored := await claim.begin()) is not None:
            if not (isinstance(stored.exact, Reply) and stored.exact.api == dialect.name):
                raise hr.IdempotencyCollisionError(
                    "this turn began with another API; interrupt it, and send its prompt again",
                    session_id=self._turn.session_id,
                )
            with reading(f"the reply {key!r}", self._turn.session_id):
                # All that will be asked of it, before any of its tools runs.
                dialect.shown(stored.exact.value)
                for call in dialect.calls(stored.exact.value):
                    dialect.result(call, "", is_error=False)
            return stored.exact.value
        try:
            sent = {name: value for name, value in params.items() if name != "stream"}
            response = await dialect.ask(sent, None if "stream" in params else claim)
            reply = dialect.shown(response)
        except Exception as error:
            await claim.fail(error)
            raise
        except BaseException:
            claim.abandon()
            raise
        exact = Reply(api=dialect.name, value=response)
        await claim.finish(reply.message, exact=exact, model=reply.model, usage=reply.usage)
        return response

    def _take(self, value: object) -> _Call:
        """The reply's own call. One that has run before keeps its key, and so runs no more."""
        progress = self._progress
        for calls in (progress.calls, progress.done[::-1]):
            if found := next((call for call in calls if call.value == value), None):
                if calls is progress.calls:
                    progress.done.append(calls.pop(calls.index(found)))
                return found
        raise ValueError(
            "this is none of the tool calls that create() has returned in this turn; pass the "
            "call unchanged, and wrap the tool if it needs other arguments"
        )
