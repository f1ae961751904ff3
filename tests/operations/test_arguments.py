import io
from datetime import timedelta

import pytest

from harness_replay import operations as ops
from tests.operations.helpers import add_batches, ids_in


@pytest.mark.parametrize("path", [None, b"chat.jsonl", 5, io.StringIO()])
async def test_a_path_is_a_path_or_a_binary_file(memory, path):
    await add_batches(memory, 1)
    for call in (ops.export_session(memory, "chat", path), ops.import_session(memory, path)):
        with pytest.raises(TypeError, match="binary file"):
            await call


async def test_a_store_s_name_is_no_harness(memory):
    for call in (
        lambda: ops.copy_session("./a", memory, "chat"),
        lambda: ops.copy_session(memory, "./a", "chat"),
        lambda: ops.copy_store("./a", memory),
        lambda: ops.copy_store(memory, "./a"),
        lambda: ops.export_session("./a", "chat", io.BytesIO()),
        lambda: ops.import_session("./a", io.BytesIO()),
        lambda: ops.delete_session("./a", "chat"),
        lambda: ops.prune_sessions("./a", older_than=timedelta(0)),
        lambda: ops.salvage_session("./a", "chat", "new"),
        lambda: ops.salvage_session(memory, "chat", "new", target="./a"),
    ):
        with pytest.raises(TypeError, match="Harness"):
            await call()


async def test_an_async_on_session_is_awaited(memory, connect):
    outcomes = []

    async def note(result):
        outcomes.append(result.outcome)

    await add_batches(memory, 1)
    await ops.copy_store(memory, await connect("memory:"), on_session=note)
    for wrong in ({"progress": note}, {"on_session": []}):
        with pytest.raises(TypeError):
            await ops.prune_sessions(memory, older_than=timedelta(0), **wrong)
    assert await ids_in(memory) == ["chat"]
    await ops.prune_sessions(memory, older_than=timedelta(0), on_session=note)
    assert outcomes == ["copied", "deleted"]
