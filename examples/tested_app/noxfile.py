import nox

nox.options.sessions = ["tests"]

# In a project of your own: "harness-replay[testing]".
LIBRARY = "../..[testing]"


@nox.session
def tests(session: nox.Session) -> None:
    session.install(LIBRARY)
    session.run("python", "-m", "pytest", *session.posargs)


@nox.session
def record(session: nox.Session) -> None:
    """Run the agent, and export its session for the tests."""
    session.install(LIBRARY)
    session.run("python", "shop.py", *(session.posargs or ["tests/refund.jsonl"]))
