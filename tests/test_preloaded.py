"""The kill tests rely on the preloaded Python ending just as a plain one would."""

import os
import signal
import subprocess

import pytest

from tests.support import preloaded


def run(program, *arguments, **options):
    command = [*preloaded.python(), "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_a_program_gets_what_the_command_was_given(tmp_path):
    program = "import os, sys; print(input(), sys.argv[1], os.environ['WORD'], os.getcwd())"
    done = run(program, "two", input="one\n", env=os.environ | {"WORD": "three"}, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == f"one two three {tmp_path.resolve()}\n"


@pytest.mark.parametrize(
    ("program", "status", "error"),
    [
        ("raise SystemExit(7)", 7, ""),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("import os; os.kill(os.getpid(), 9)", -signal.SIGKILL, ""),
        ("import sys; sys.exit('harness_replay' in sys.modules)", 0, ""),
    ],
)
def test_the_command_ends_as_its_program_does(program, status, error):
    done = run(program)
    assert done.returncode == status
    assert error in done.stderr


def test_killing_the_command_kills_the_program():
    command = [*preloaded.python(), "-c", "import signal; print(flush=True); signal.pause()"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        process.kill()
        assert process.stdout.read() == b""
