"""A loop of one's own for each provider API, with and without the journal."""

import json
from dataclasses import dataclass, field

import anthropic
import openai

from harness_replay.integrations.anthropic import Journal
from harness_replay.integrations.openai import ChatJournal, ResponsesJournal

SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}


@dataclass
class Loop:
    client: object
    system: str = "You help with orders."
    descriptions: dict = field(default_factory=lambda: {"lookup": "Find.", "refund": "Pay back."})
    settings: dict = field(default_factory=dict)

    async def run(self, turn, tools, *, own_list=False, limit=None, **options):
        journal = self.Journal(turn, self.client, **options)
        history = await journal.history(limit=limit)
        while True:
            reply = await journal.create(**self.params(history), **self.settings)
            if not (calls := self.calls(reply)):
                return reply
            results = [await journal.run_tool(c, tools.get(self.name(c))) for c in calls]
            if own_list:
                history += self.said(reply) + self.answered(results)
            else:
                history = await journal.history(limit=limit)

    async def run_bare(self, history, prompt, tools):
        history.append({"role": "user", "content": prompt})
        while True:
            reply = await self.create(**self.params(history), **self.settings)
            history += self.said(reply)
            if not (calls := self.calls(reply)):
                return reply
            history += self.answered([await self.call_bare(call, tools) for call in calls])

    def name(self, call):
        return call.name

    def answered(self, results):
        return results


class MessagesLoop(Loop):
    Journal, field, Error = Journal, "messages", anthropic.APIError

    @staticmethod
    def connect(provider, **options):
        return anthropic.AsyncAnthropic(**provider.anthropic, **options)

    def create(self, **params):
        return self.client.messages.create(**params)

    def params(self, history):
        tools = [
            {"name": name, "description": text, "input_schema": SCHEMA}
            for name, text in self.descriptions.items()
        ]
        fixed = {"model": "small", "max_tokens": 500, "system": self.system}
        return fixed | {"tools": tools, "messages": history}

    def calls(self, reply):
        return [block for block in reply.content if block.type == "tool_use"]

    def said(self, reply):
        return [{"role": "assistant", "content": reply.content}]

    def answered(self, results):
        return [{"role": "user", "content": results}]

    async def call_bare(self, call, tools):
        content = await tools[call.name](**call.input)
        return {"type": "tool_result", "tool_use_id": call.id, "content": content}


class ChatLoop(Loop):
    Journal, field, Error = ChatJournal, "messages", openai.APIError

    @staticmethod
    def connect(provider, **options):
        return openai.AsyncOpenAI(**provider.openai, **options)

    def create(self, **params):
        return self.client.chat.completions.create(**params)

    def params(self, history):
        tools = [
            {"type": "function", "function": {"name": n, "description": text, "parameters": SCHEMA}}
            for n, text in self.descriptions.items()
        ]
        system = {"role": "system", "content": self.system}
        return {"model": "small", "tools": tools, "messages": [system, *history]}

    def calls(self, reply):
        return reply.choices[0].message.tool_calls or []

    def name(self, call):
        return call.function.name

    def said(self, reply):
        return [reply.choices[0].message.to_dict(exclude_none=True)]

    async def call_bare(self, call, tools):
        content = await tools[call.function.name](**json.loads(call.function.arguments))
        return {"role": "tool", "tool_call_id": call.id, "content": content}


class ResponsesLoop(Loop):
    Journal, field, Error = ResponsesJournal, "input", openai.APIError
    connect = staticmethod(ChatLoop.connect)

    def create(self, **params):
        return self.client.responses.create(**params)

    def params(self, history):
        tools = [
            {"type": "function", "name": name, "description": text, "parameters": SCHEMA}
            for name, text in self.descriptions.items()
        ]
        fixed = {"model": "small", "instructions": self.system, "store": False}
        return fixed | {"tools": tools, "input": history}

    def calls(self, reply):
        return [item for item in reply.output if item.type == "function_call"]

    def said(self, reply):
        return reply.output

    async def call_bare(self, call, tools):
        output = await tools[call.name](**json.loads(call.arguments))
        return {"type": "function_call_output", "call_id": call.call_id, "output": output}


LOOPS = {"anthropic": MessagesLoop, "chat": ChatLoop, "responses": ResponsesLoop}
