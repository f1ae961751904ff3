"""`nox` runs lint, types, wheel and tests. The other sessions run only with -s."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["checks"]
nox.options.reuse_venv = "yes"

# Hundreds of the tests' processes would each compile what they import.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
OLDEST_MINOR = 11
QUICKEST_INSTALLER = "uv|virtualenv"
BIOME = ("npm", "exec", "--yes", "--no-update-notifier", "--", "@biomejs/biome@2.6.9")


def _runs(version: str) -> bool:
    """A version manager's shim may exist and not run."""
    python = shutil.which(f"python{version}")
    probe = [python, "-c", "import ensurepip"]
    return bool(python) and subprocess.run(probe, capture_output=True).returncode == 0


def _oldest_and_newest() -> list[str] | None:
    versions = list(filter(_runs, (f"3.{minor}" for minor in range(OLDEST_MINOR, 30))))
    return list(dict.fromkeys(versions[:1] + versions[-1:])) or None


PYTHONS = _oldest_and_newest()
# asyncio's cancellation differs between versions.
CANCELLATION_TESTS = [
    f"tests/{name}" for name in ("adapter", "journal", "live", "session", "worker")
]


def _groups(*names: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, *names)


def _install(session: nox.Session, *groups: str) -> None:
    session.install("-e", ".[all]", *_groups(*groups))


def _pytest(session: nox.Session, *selection: str, workers_per_core: int = 2) -> None:
    """A core has time for two workers, as tests also wait: for disks, leases and processes."""
    session.run("python", "-m", "tests.support.programs")
    workers = min(workers_per_core * (os.cpu_count() or 1), 8)
    options = ["-q", f"--numprocesses={workers}", "--dist=worksteal"]
    session.run("pytest", *selection, *(session.posargs or options))


@nox.session(venv_backend="none")
def checks(session: nox.Session) -> None:
    """The whole test suite and, meanwhile, every other check. Their output comes last."""
    suite, *newer = [f"tests-{python}" for python in PYTHONS or ()] or ["tests"]
    others = ["types", "wheel", "lint", *newer]
    nox_ = [sys.executable, "-m", "nox", "--sessions"]
    arguments = ["--", *session.posargs]
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen([*nox_, *others, *arguments], stdout=output, stderr=output) as rest:
            tested = subprocess.run([*nox_, suite, *arguments])
        output.seek(0)
        print(output.read(), flush=True)
    if tested.returncode or rest.returncode:
        session.error(f"{suite} failed" if tested.returncode else f"one of {others} failed")


@nox.session(venv_backend=QUICKEST_INSTALLER)
def lint(session: nox.Session) -> None:
    """ruff on all Python, and Biome on the viewer's JavaScript."""
    session.install(*(name for name in _groups("lint") if name.startswith("ruff")))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("python", "-m", "tests.support.programs", "node", "npm")
    session.run(*BIOME, "ci", "--error-on-warnings", external=True)


@nox.session(venv_backend=QUICKEST_INSTALLER)
def types(session: nox.Session) -> None:
    """mypy --strict on the source, and the direction of its imports."""
    _install(session, "lint")
    session.run("mypy", "--strict")
    session.run("lint-imports")


@nox.session(reuse_venv=False)
def wheel(session: nox.Session) -> None:
    """Install a built wheel with no extras, and use it outside the checkout."""
    with tempfile.TemporaryDirectory() as outside, session.chdir(outside):
        session.run("python", "-m", "pip", "wheel", "-q", "--no-deps", str(ROOT))
        session.install(*map(str, Path(outside).glob("*.whl")))
        session.run("python", str(ROOT / "examples" / "quickstart.py"), "sessions")
        session.run("python", str(ROOT / "examples" / "demo.py"), "sessions")
        session.run("harness-replay", "verify", "sessions")
        session.run("harness-replay", "gates", "sessions")


@nox.session(python=PYTHONS, venv_backend=QUICKEST_INSTALLER)
def tests(session: nox.Session) -> None:
    """Every test on the oldest installed Python, and on the newest where cancellation matters."""
    if PYTHONS is None or session.python == PYTHONS[0]:
        _install(session, "test", "bench")
        if not session.posargs:  # Compiles the imports once, where each worker would.
            session.run("pytest", "--collect-only", "-qq", silent=True)
        _pytest(session)
    else:
        _install(session, "test")
        _pytest(session, *(() if session.posargs else CANCELLATION_TESTS), workers_per_core=1)


@nox.session(reuse_venv=False)
@nox.parametrize("part", ["core", "frameworks"])
def lowest(session: nox.Session, part: str) -> None:
    """The tests at the lowest versions allowed. Frameworks lift some of those, so they go apart."""
    extras = "all" if part == "frameworks" else "looprig,postgres,web,testing"
    session.install("uv")
    session.run("uv", "pip", "install", "-q", "--resolution", "lowest-direct", "-e", f".[{extras}]")
    pins = Path(session.create_tmp(), "pins.txt")
    pins.write_text(session.run("uv", "pip", "freeze", "-q", "--exclude-editable", silent=True))
    tools = [name for name in _groups("test") if part == "frameworks" or "lang" not in name]
    session.run("uv", "pip", "install", "-q", "-c", str(pins), *tools)
    others = ["integrations", "test_benchmarks.py", "test_docs.py", "test_public_api.py"]
    ignored = [f"--ignore=tests/{name}" for name in (*others, "web/test_chat_page.py")]
    ignored.append("--deselect=tests/web/test_serve.py::test_the_example_refunds")
    _pytest(session, *(["tests/integrations"] if part == "frameworks" else ignored))


@nox.session
def bench(session: nox.Session) -> None:
    """Measure against the peers. `nox -s bench -- --help` lists the options."""
    _install(session, "test", "bench")
    session.run("python", "-m", "tests.support.programs", "postgres", "redis-server")
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session
def soak(session: nox.Session) -> None:
    """50,000 seeds of the fault simulation, and 2,000 real kills. It needs PostgreSQL."""
    _install(session, "test")
    options = session.posargs or ["--seeds", "50000", "--kills", "2000"]
    session.run("python", "-m", "tests.simulation", *options)


@nox.session
def small_model(session: nox.Session) -> None:
    """An example against a real model of 135M parameters. It needs llama.cpp's llama-server."""
    session.install("-e", ".[openai]", *_groups("small-model"))
    session.run("python", "-m", "tests.integrations.small_model", session.create_tmp())


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz our parsers with atheris."""
    _install(session, "test", "fuzz")
    session.run("python", "-m", "tests.fuzz", *session.posargs)


@nox.session
def mutation(session: nox.Session) -> None:
    """Mutate the state machine, keyed work and the worker. At least 90% of the mutants must die."""
    _install(session, "test", "mutation")
    session.run("python", "-m", "tests.mutation", *session.posargs)
