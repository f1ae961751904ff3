import pytest

from tests.worker.shop import Shop


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def memory(connect):
    return await connect("memory:")
