"""The targets by name. They are imported only when asked for, so that atheris can instrument."""

import pkgutil

TARGETS = {
    "journal": "targets:Journal",
    "looprig": "targets:Looprig",
    "import": "targets:Import",
    "recorded": "targets:Recorded",
    "relay": "targets:Relay",
    "chat": "web:Chat",
    "ag-ui": "web:AgUi",
    "queries": "web:Queries",
    "markdown": "texts:Markdown",
    "address": "texts:Address",
    "sqlite-session": "histories:SqliteSession",
    "message-json": "histories:MessageJson",
    "pydantic-ai-notes": "notes:PydanticAi",
    "openai-agents-notes": "notes:OpenAiAgents",
    "langgraph-notes": "notes:LangGraph",
    "sdk-notes": "notes:SdkLoops",
}


def load(name):
    return pkgutil.resolve_name(f"tests.fuzz.{TARGETS[name]}")
