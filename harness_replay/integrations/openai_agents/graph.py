"""The agents that a run can reach from its first one."""

import weakref
from collections.abc import Iterator
from typing import Any

from agents import Agent


def reachable(start: Agent[Any]) -> list[Agent[Any]]:
    """Through handoffs and tools, nearest first. One that only a callback names is not found."""
    found = {id(start): start}
    for agent in (queue := [start]):
        for link in (*agent.handoffs, *agent.tools):
            for target in _agents_of(link):
                if id(target) not in found:
                    found[id(target)] = target
                    queue.append(target)
    return queue


def _agents_of(link: object) -> Iterator[Agent[Any]]:
    """The SDK does not say which agent a `Handoff` or a tool leads to, but each refers to it."""
    for value in [link] if isinstance(link, Agent) else vars(link).values():
        target = value() if isinstance(value, weakref.ref) else value
        if isinstance(target, Agent):
            yield target
