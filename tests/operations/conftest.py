import pytest


@pytest.fixture
def store_of(request, tmp_path):
    """Gives a named, empty store of a kind. Those in PostgreSQL are schemas of one database."""

    def store_of(kind, name):
        if kind == "postgres":
            return f"{request.getfixturevalue('postgres_url')}?schema={name}"
        return "memory:" if kind == "memory" else str(tmp_path / name)

    return store_of


@pytest.fixture
async def memory(connect):
    return await connect("memory:")
