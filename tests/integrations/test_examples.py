import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import preloaded

EXAMPLES = Path(__file__).parents[2] / "examples"

# Runs an example as a program that any use of the network would end.
OFFLINE = """
import gc, runpy, socket, sys, os

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(99)

sys.addaudithook(refuse)
gc.set_threshold(100_000)  # Collections would take a third of the time.
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run(python, name, *arguments):
    """With no key, and none of the settings that the tests give their other processes."""
    command = [*python, "-c", OFFLINE, EXAMPLES / f"{name}_refund.py", *arguments]
    environment = {"PATH": os.environ["PATH"]}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.mark.parametrize(
    "name", ["anthropic", "openai", "pydantic_ai", "openai_agents", "langgraph", "langgraph_agent"]
)
def test_an_example_runs_twice_on_one_store(name, tmp_path):
    for count, python in enumerate([[sys.executable], preloaded.python()], 1):
        done = run(python, name, tmp_path)
        assert (done.returncode, done.stderr) == (0, "")
        assert done.stdout.count("refunding order 7") == 1
        assert done.stdout.count("assistant: The till says: order 7 refunded") == count


@pytest.mark.parametrize("name", ["pydantic_ai", "openai_agents"])
def test_a_models_name_goes_to_the_framework(name):
    model = "openai:some-model" if name == "pydantic_ai" else "some-model"
    done = run(preloaded.python(), name, "--model", model)
    assert done.returncode == 1
    assert "OPENAI_API_KEY" in done.stderr
