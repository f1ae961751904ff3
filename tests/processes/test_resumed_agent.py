import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "resumed_agent.py"


def test_the_example_is_killed_at_its_approval_and_calls_the_model_once_a_reply(shared_target):
    command = [sys.executable, EXAMPLE, shared_target]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    before, after = output.split("was killed")
    assert (before.count("model is called"), before.count("refund is paid")) == (1, 0)
    assert (after.count("model is called"), after.count("refund is paid")) == (1, 1)
    assert "The turn is done. Done: $40 refunded" in after
