"""The groups, in the order of the published table."""

import importlib

from benchmarks import report
from benchmarks.measure import Bench, Row

TITLES = {
    "replay": "Replay",
    "appends": "Durable appends",
    "slow_disk": "Durable appends on a slow disk",
    "watchers": "Live readers",
    "stalls": "Event-loop stalls",
    "memory": "Memory",
    "sessions": "Sessions and turns",
    "keyed": "Keyed work",
    "reruns": "Recorded requests and re-runs",
    "pydantic_turns": "Pydantic AI turns",
    "agents_turns": "Turns of a plain loop and of OpenAI agents",
    "sdk_turns": "Turns of a loop on a provider's SDK",
    "langgraph_turns": "LangGraph turns",
    "langgraph_bytes": "LangGraph storage",
    "postgres": "PostgreSQL",
    "finding": "Finding sessions",
    "workers": "Workers",
    "web": "Server-Sent Events",
    "chat": "Loading a chat",
}


async def run_group(name: str, bench: Bench) -> list[Row]:
    """Print each row as soon as it is measured."""
    rows = []
    async for row in importlib.import_module(f"benchmarks.{name}").run(bench):
        print(report.line(row), flush=True)
        rows.append(row)
    return rows
