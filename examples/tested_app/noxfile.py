import nox

nox.options.sessions = ["tests", "rerun"]

# In a project of your own: "harness-replay[testing]".
LIBRARY = "../..[testing]"


@nox.session
def tests(session: nox.Session) -> None:
    session.install(LIBRARY)
    session.run("python", "-m", "pytest", "tests/test_shop.py", *session.posargs)


@nox.session
def rerun(session: nox.Session) -> None:
    """Check the agent against its recorded sessions. `-- --accept-requests` updates them."""
    session.install(LIBRARY)
    session.run("python", "-m", "pytest", "tests/test_sessions.py", *session.posargs)


@nox.session
def record(session: nox.Session) -> None:
    """Run the agents, and export their sessions for the tests."""
    session.install(LIBRARY)
    session.run("python", "shop.py", *(session.posargs or ["tests/refund.jsonl"]))
    session.run("python", "support.py", "tests/sessions")
