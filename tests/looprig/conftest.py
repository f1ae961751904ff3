import pytest

from tests.looprig.stores import GoStore


@pytest.fixture
def go(tmp_path):
    return GoStore(tmp_path / "go")
