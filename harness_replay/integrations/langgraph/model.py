"""Recording a model that is called where no middleware reaches."""

from collections.abc import Sequence
from typing import Any

from langchain.agents.middleware import ModelResponse
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from harness_replay.integrations.langgraph import requests
from harness_replay.integrations.langgraph.recorder import current


class JournalModel(BaseChatModel):
    """A chat model whose calls are recorded, and used again by a resumed turn and a re-run.

    Wrap the model of a hand-built node, or of a middleware such as `SummarizationMiddleware`.
    People see a reply only if it is added to the graph's messages. Outside `run`, calls go straight
    to the model.
    """

    model: Any

    def __init__(self, model: Any, **fields: Any) -> None:
        fields = {"profile": getattr(model, "profile", None), "model": model} | fields
        super().__init__(**fields)

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> "JournalModel":
        """The same for the model with these tools."""
        return JournalModel(self.model.bind_tools(tools, **kwargs))

    @property
    def _llm_type(self) -> str:
        # Middleware picks its way of counting tokens by this.
        return str(requests.of_model(self.model, [], {})["settings"].get("_type", "journal"))

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        if current.get() is not None:
            raise NotImplementedError("the journal is asynchronous; use the model's ainvoke")
        reply = self.model.invoke(messages, stop=stop, **kwargs)
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        async def call() -> ModelResponse[Any]:
            reply = await self.model.ainvoke(messages, stop=stop, **kwargs)
            if not isinstance(reply, AIMessage):
                raise TypeError(
                    f"JournalModel wraps a chat model, but this gave a {type(reply).__name__}; "
                    "wrap the model first, as in JournalModel(model).with_structured_output(schema)"
                )
            return ModelResponse([reply])

        if (recorder := current.get()) is None:
            response = await call()
        else:
            request = requests.of_model(self.model, messages, {"stop": stop, **kwargs})
            response = await recorder.call_model(request, call, hidden=True)
        return ChatResult(generations=[ChatGeneration(message=response.result[0])])
