import asyncio
import contextlib
import os
import pty
from pathlib import Path

from harness_replay.cli.verify import MAX_FAULTS
from tests.cli.conftest import Note, cli, objects
from tests.looprig.stores import FENCE, SESSION, GoStore, event


async def test_it_names_the_place_of_each_fault_and_goes_on(store, harness):
    seqs = {}
    for name in ("bit", "blob", "sound"):
        async with harness.session(name) as session:
            seqs[name] = await session.publish(
                Note(text=name * 200_000 if name == "blob" else "abc")
            )
            await session.publish(Note(text="later"))
    assert (await cli("verify", store)).exit_code == 0
    (journal,) = Path(store).rglob("bit.jsonl")
    journal.write_bytes(journal.read_bytes().replace(b'"abc"', b'"abd"'))
    (blob,) = [path for path in Path(store, "blobs").rglob("*") if path.is_file()]
    blob.write_bytes(blob.read_bytes().replace(b"blob", b"blub", 1))

    result = await cli("verify", store, "--json")
    found = {
        report["session_id"]: (
            report["complete"],
            [(f["error"], f["seq"]) for f in report["faults"]],
        )
        for report in objects(result.stdout)
    }
    assert found == {
        "bit": (False, [("ReplayReadError", seqs["bit"])]),
        "blob": (True, [("BlobIntegrityError", seqs["blob"])]),
        "sound": (True, []),
    }
    assert (result.exit_code, objects(result.stderr)[-1]["error"]) == (1, "ReplayReadError")
    result = await cli("verify", store)
    assert result.exit_code == 1 and f"seq {seqs['blob']} " in result.stdout
    assert (await cli("verify", store, "sound")).exit_code == 0


async def test_it_stops_after_the_limit_on_faults(tmp_path):
    for bad, complete in ((MAX_FAULTS - 1, True), (MAX_FAULTS + 1, False)):
        go = GoStore(tmp_path).write(FENCE, *[b"{"] * bad, event())
        (report,) = objects((await cli("verify", go.target, SESSION, "--json")).stdout)
        assert (len(report["faults"]), report["complete"]) == (min(bad, MAX_FAULTS), complete)


async def test_a_terminal_gets_a_progress_bar_and_results_stay_on_standard_output(
    store, gate, spawn
):
    ours, theirs = pty.openpty()
    process = await spawn(
        "verify", store, "--json", stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )
    os.close(theirs)

    def screen():
        shown = b""
        with contextlib.suppress(OSError):  # How Linux ends a terminal.
            while block := os.read(ours, 4096):
                shown += block
        os.close(ours)
        return shown

    assert b"100%" in await asyncio.to_thread(screen)
    assert objects(await process.stdout.read())[0]["ok"] is True
