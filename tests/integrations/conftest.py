import pytest

from tests.integrations.shops import SHOPS, make_shop


@pytest.fixture
def target(tmp_path):
    """The integrations see no backend. The tests that kill processes use PostgreSQL too."""
    return str(tmp_path / "store")


@pytest.fixture(params=list(SHOPS))
def framework(request):
    return request.param


@pytest.fixture
def shop(framework, tmp_path):
    return make_shop(framework, tmp_path)
