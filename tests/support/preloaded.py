"""A Python that starts at once, because a framework takes seconds to import.

    subprocess.run([*preloaded.python(), "-m", "tests.integrations.worker", ...])

The program (`-m` or `-c`) runs in a process of its own, forked from a server that has imported the
frameworks and nothing of ours. It gets the command's streams, folder and environment, and the
command ends as the program does. Any signal that ends the command kills the program.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import pickle
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

FRAMEWORKS = ("agents", "anthropic", "langchain", "langgraph", "openai", "pydantic_ai")
NO_TELEMETRY = {
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}

_COMMAND = """
import os, pickle, socket, sys

server = socket.socket(socket.AF_UNIX)
server.connect(sys.argv[1])
socket.send_fds(server, [b"."], [0, 1, 2])
server.sendall(pickle.dumps((sys.argv[2:], os.getcwd(), dict(os.environ))))
if (status := int(server.recv(16))) < 0:
    os.kill(os.getpid(), -status)
sys.exit(status)
"""


@functools.cache
def python():
    """The words that replace `sys.executable`. It preloads what this process has imported."""
    modules = [name for name in list(sys.modules) if name.startswith(FRAMEWORKS)]
    folder = tempfile.mkdtemp(prefix="harness-replay-")
    atexit.register(shutil.rmtree, folder)
    with socket.create_server(f"{folder}/python", family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno()), *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            cwd=Path(__file__).parents[2],
            env=os.environ | NO_TELEMETRY,
        )
    atexit.register(lambda: (server.kill(), server.communicate()))
    return (sys.executable, "-I", "-S", "-c", _COMMAND, f"{folder}/python")


def _preload(modules):
    gc.disable()
    for name in modules:
        with contextlib.suppress(ImportError):  # Not every entry of `sys.modules` has a file.
            importlib.import_module(name)
    gc.freeze()  # Or each child's first collection would copy every page.
    gc.enable()


def _accept(listener):
    """Returns once for each command, in a new process. The server ends with its input."""
    with listener:
        while select.select([listener, sys.stdin], [], [])[0] == [listener]:
            command, _ = listener.accept()
            if not os.fork():
                return command
            command.close()
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
    os._exit(0)


def _supervise(command):
    """Returns in a child. The parent tells the command how that child ended."""

    def kill_with_the_command():
        command.recv(1)
        os.killpg(0, signal.SIGKILL)

    os.setsid()
    if pid := os.fork():
        threading.Thread(target=kill_with_the_command).start()
        command.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    command.close()


def _run(option, program, *arguments):
    sys.argv = [option, *arguments]
    if option == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        assert option == "-c"
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(program, vars(main))


def _main(listener, *modules):
    _preload(modules)
    command = _accept(socket.socket(fileno=int(listener)))
    _, streams, _, _ = socket.recv_fds(command, 1, 3)
    with command.makefile("rb") as request:
        words, folder, environment = pickle.load(request)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    _supervise(command)
    os.chdir(folder)
    sys.path[0] = folder
    os.environ.clear()
    os.environ.update(environment)
    _run(*words)


if __name__ == "__main__":
    _main(*sys.argv[1:])
