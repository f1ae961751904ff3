"""Routing a run's model calls through the journal, with the caller's own agents and models.

The SDK has no hook that can give a reply in a model's place, and it looks at a model's class to
decide what to send. So while a run uses a model, two of that object's methods are shadowed. They
pass on any call that is not the run's.
"""

import copy
import functools
import inspect
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from typing import Any, cast

from agents import Model, ModelProvider, ModelResponse, RunConfig
from agents.models import get_default_model
from agents.run import CallModelData, ModelInputData

from harness_replay.integrations.openai_agents import items
from harness_replay.integrations.openai_agents.items import Item
from harness_replay.integrations.openai_agents.model_call import ModelCall
from harness_replay.integrations.openai_agents.progress import position
from harness_replay.integrations.openai_agents.tools import noticing_failures

_METHODS = ("get_response", "stream_response")
_PARAMETERS = tuple(inspect.signature(Model.get_response).parameters)[1:]

_next_call: ContextVar[ModelCall | None] = ContextVar("next_model_call", default=None)
# By the id of each shadowed model: how many runs use it, and the attributes that it had itself.
_users: Counter[int] = Counter()
_own_attributes: dict[int, dict[str, Any]] = {}
# Runs on the loops of several threads may share a model.
_lock = threading.Lock()


class Models(ModelProvider):
    """Gives `config`, a copy of the caller's under which model calls are journaled."""

    def __init__(self, given: RunConfig) -> None:
        self._given = given
        self._shadowed: dict[int, Model] = {}
        self.config = copy.copy(given)
        self.config.model_provider = self
        self.config.call_model_input_filter = self._before_call
        self.config.tool_error_formatter = noticing_failures(given.tool_error_formatter)

    def get_model(self, model_name: str | None) -> Model:
        try:
            model = self._given.model_provider.get_model(model_name)
        except Exception as error:  # A stored reply needs no client, and so no API key.
            model = _Unavailable(error)
        self._shadow(model)
        return model

    def release(self) -> None:
        """Leave each model as it was, unless another run is using it."""
        with _lock:
            while self._shadowed:
                number, model = self._shadowed.popitem()
                _users[number] -= 1
                if not _users[number]:
                    del _users[number]
                    for method in _METHODS:
                        vars(model).pop(method, None)
                    vars(model).update(_own_attributes.pop(number))

    def _shadow(self, model: Model) -> None:
        with _lock:
            if (number := id(model)) in self._shadowed:
                return
            self._shadowed[number] = model
            _users[number] += 1
            if _users[number] == 1:
                own = vars(model)
                _own_attributes[number] = {name: own[name] for name in _METHODS if name in own}
                for name in _METHODS:
                    own[name] = functools.partial(_route, name, getattr(model, name))

    async def _before_call(self, data: CallModelData[Any]) -> ModelInputData:
        where, given, agent = position.get(), self._given, data.agent
        if where is not None and where.thread.remarks:
            _add_remarks(data.model_data.input, where.thread.remarks)
        filtered: Any = data.model_data
        if given.call_model_input_filter is not None:
            filtered = given.call_model_input_filter(data)
            filtered = await filtered if inspect.isawaitable(filtered) else filtered
        if where is not None and isinstance(filtered, ModelInputData):
            model = agent.model if given.model is None else given.model
            name = model
            if isinstance(model, Model):
                self._shadow(model)
                name = getattr(model, "model", None)
            guardrails = agent.input_guardrails, agent.output_guardrails
            guarded = any((*guardrails, given.input_guardrails, given.output_guardrails))
            name = name if isinstance(name, str) else None if model else get_default_model()
            _next_call.set(ModelCall(where, agent.name, name, filtered.instructions, guarded))
        return cast(ModelInputData, filtered)


def _route(method: str, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    if (call := _next_call.get()) is None or not call.awaits(given):
        return real(*args, **kwargs)
    return getattr(call, method)(functools.partial(real, *args, **kwargs), given)


def _add_remarks(listed: list[Item], remarks: dict[str, str]) -> None:
    left = dict(remarks)
    for index in reversed(range(len(listed))):
        if items.is_output(item := listed[index]) and items.call_id_of(item) in left:
            listed[index] = items.with_remark(item, left.pop(items.call_id_of(item)))


class _Unavailable(Model):
    def __init__(self, error: Exception) -> None:
        self._error = error

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        raise self._error

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        raise self._error
