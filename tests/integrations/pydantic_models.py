"""Scripted Pydantic AI models that can stream, and what they were sent."""

import json

from pydantic_ai import messages as ai
from pydantic_ai.capabilities import AbstractCapability, CompactionResult
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel


def call(name, id_=None, **arguments):
    return ai.ToolCallPart(name, json.dumps(arguments), name if id_ is None else id_)


def model_of(respond, name="scripted"):
    """`respond(messages, info)` gives a text or a list of parts, and may be async."""

    async def parts(messages, info):
        given = respond(messages, info)
        given = await given if hasattr(given, "__await__") else given
        return [ai.TextPart(given)] if isinstance(given, str) else given

    async def whole(messages, info):
        return ai.ModelResponse(await parts(messages, info))

    async def stream(messages, info):
        for place, part in enumerate(await parts(messages, info)):
            if isinstance(part, ai.ToolCallPart):
                yield {
                    place: DeltaToolCall(part.tool_name, part.args, tool_call_id=part.tool_call_id)
                }
            elif isinstance(part, ai.ThinkingPart):
                yield {place: DeltaThinkingPart(content=part.content, signature=part.signature)}
            else:
                yield part.content

    return FunctionModel(whole, stream_function=stream, model_name=name)


def playing(*replies, sent=None, name="scripted"):
    """Gives the replies in order. An exception is raised. `sent` gets each request's outline."""
    left = list(replies)

    def respond(messages, info):
        if sent is not None:
            sent.append(outline(messages))
        if isinstance(reply := left.pop(0), BaseException):
            raise reply
        return reply

    return model_of(respond, name)


class Summary(AbstractCapability):
    async def summary(self, request):
        return "In short."

    async def compact_history(self, ctx, request):
        part = ai.CompactionPart(await self.summary(request))
        messages = [ai.ModelRequest([part]), request.messages[-1]]
        return CompactionResult(messages=messages, part=part, handler="summary")


def outline(messages):
    return [
        f"{part.tool_name}()" if isinstance(part, ai.ToolCallPart) else getattr(part, "content", "")
        for message in messages
        for part in message.parts
    ]
