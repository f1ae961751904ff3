import asyncio
import contextlib
import os
import pty
import signal
import subprocess

import pytest

from tests.cli.conftest import PROGRAM, cli, objects
from tests.operations.helpers import add_batches, converse, exported, files_under, ids_in
from tests.operations.test_delete import last_written
from tests.operations.test_import import SAMPLE, SAMPLE_PATH
from tests.operations.test_salvage import damage
from tests.postgres.helpers import PATIENCE_SECONDS


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture
async def harness(store, connect):
    return await connect(store)


async def test_copy_goes_to_postgresql_and_back(harness, store, postgres_url, connect, tmp_path):
    await converse(harness)
    await add_batches(harness, 1, session_id="other")
    there = await cli("copy", store, postgres_url)
    assert there.exit_code == 0 and "2 session(s) verified" in there.stdout
    back = await cli("copy", postgres_url, tmp_path / "back", "chat", "--json")
    assert [(line["session_id"], line["outcome"]) for line in objects(back.stdout)] == [
        ("chat", "copied")
    ]
    assert await exported(await connect(tmp_path / "back")) == await exported(harness)


async def test_copy_fails_after_copying_what_it_can(harness, store, tmp_path, connect):
    for name in ("a", "chat", "z"):
        await add_batches(harness, 2, session_id=name)
    await damage(store, 3)
    result = await cli("copy", store, tmp_path / "to", "--json")
    assert result.exit_code == 1
    assert objects(result.stderr)[-1]["error"] == "ReplayReadError"
    assert objects(result.stdout)[-1]["session_id"] == "chat"
    assert await ids_in(await connect(tmp_path / "to")) == ["a", "z"]


async def test_a_wrong_source_makes_no_store(tmp_path):
    for words in (("copy", tmp_path / "typo", tmp_path / "to"), ("rm", tmp_path / "typo", "s")):
        assert (await cli(*words)).exit_code == 1
    assert (await cli("import", tmp_path / "to", tmp_path / "typo")).exit_code == 2
    assert os.listdir(tmp_path) == []


async def test_export_and_import_by_file_and_by_pipe(store, tmp_path):
    def run(*words, **options):
        return subprocess.run([*PROGRAM, *words], capture_output=True, check=True, **options)

    assert "as session chat" in run("import", store, "-", input=SAMPLE).stdout.decode()
    piped = run("export", store, "chat")
    assert piped.stdout == SAMPLE and b"private payloads" in piped.stderr
    assert "private payloads" in (await cli("export", store, "chat", tmp_path / "out")).stdout
    renamed = await cli("import", store, tmp_path / "out", "--as", "again", "--json")
    assert objects(renamed.stdout) == [{"session_id": "again", "records": SAMPLE.count(b"\n") - 2}]


async def test_import_names_the_line(store, tmp_path):
    (tmp_path / "bad").write_bytes(SAMPLE.replace(b'"seq":3', b'"seq":"\x1b[2J'))
    result = await cli("import", store, tmp_path / "bad")
    assert result.exit_code == 1 and result.stderr.startswith("error: line 4: ")


async def test_rm_deletes_what_it_can(harness, store):
    await add_batches(harness, 1, session_id="free")
    await harness.session("held")
    result = await cli("rm", store, "held", "typo", "free")
    assert (result.exit_code, result.stdout) == (1, "deleted  free\n")
    assert "another writer" in result.stderr and "no session 'typo'" in result.stderr
    assert await ids_in(harness) == ["held"]
    assert (await cli("rm", store, "free")).exit_code == 0


@pytest.mark.parametrize("age", ["2w", "14d", "336h", "20160m", "1209600s", "13.5d"])
async def test_prune_takes_an_age(harness, store, age):
    await last_written(harness, "old", 15)
    await last_written(harness, "young", 13)
    dry = await cli("prune", store, "--older-than", age, "--dry-run")
    assert "would delete 1 session(s)" in dry.stdout
    assert await ids_in(harness) == ["old", "young"]
    real = await cli("prune", store, "--older-than", age, "--json")
    assert [line["session_id"] for line in objects(real.stdout)] == ["old"]
    assert await ids_in(harness) == ["young"]


@pytest.mark.parametrize("age", ["30", "-1d", "1M", "1y", "d", "1e9d", "9" * 30 + "d", ""])
async def test_prune_guesses_no_age(harness, store, age):
    result = await cli("prune", store, "--older-than", age)
    assert result.exit_code == 2 and "30d" in result.stderr


async def test_salvage_says_what_is_missing(harness, store, tmp_path):
    gate = await converse(harness)
    tip = await harness.store.tip("chat")
    await damage(store, 4, 5, tip)
    result = await cli("salvage", store, "chat")
    assert result.exit_code == 0
    for text in ("chat-salvaged", "seq 4 to 5:", f"seq {tip} to the end", f"gate {gate.id}"):
        assert text in result.stdout
    elsewhere = await cli("salvage", store, "chat", "new", "--to", tmp_path / "to", "--json")
    assert objects(elsewhere.stdout)[0]["closed_gates"] == [gate.id]
    assert (await cli("verify", tmp_path / "to", "new")).exit_code == 0


async def test_a_terminal_gets_a_bar_and_never_an_export(store):
    def on_a_terminal(*words):
        screen, terminal = pty.openpty()
        env = os.environ | {"TERM": "xterm"}
        with subprocess.Popen([*PROGRAM, *words], stdout=terminal, stderr=terminal, env=env):
            os.close(terminal)
            shown = b""
            with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
                while data := file.read(4096):
                    shown += data
        return shown.decode()

    shown = await asyncio.to_thread(on_a_terminal, "import", store, SAMPLE_PATH)
    assert "Importing" in shown and "100%" in shown
    assert "Name a FILE" in await asyncio.to_thread(on_a_terminal, "export", store, "chat")


@pytest.mark.parametrize(("file", "lines"), [("-", 0), ("-", 1), ("/dev/stdin", 1)])
async def test_ctrl_c_ends_an_import_whose_input_is_silent(store, file, lines):
    words = [*PROGRAM, "import", store, file]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as run:
        run.stdin.writelines(SAMPLE.splitlines(keepends=True)[:lines])
        # More blank lines than a pipe holds: once they are written, the import is reading.
        await asyncio.to_thread(run.stdin.write, (b" " * 999 + b"\n") * 300)
        run.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(run.wait, PATIENCE_SECONDS) == 130
        assert run.stderr.read() == b""
    assert not any(b"chat" in data for data in files_under(store).values())


async def test_an_export_to_a_closed_pipe_ends_quietly(harness, store):
    await converse(harness)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        words = [*PROGRAM, "export", store, "chat"]
        run = await asyncio.to_thread(subprocess.run, words, stdout=pipe, stderr=subprocess.PIPE)
    assert (run.returncode, run.stderr) == (141, b"")


async def test_json_tells_a_dry_run_and_has_one_word_outcomes(harness, store):
    for name in ("held", "old"):
        await last_written(harness, name, 15)
    await harness.session("held")
    for flags in (["--dry-run"], []):
        lines = objects((await cli("prune", store, "--older-than", "1d", "--json", *flags)).stdout)
        assert [(line["outcome"], line["dry_run"]) for line in lines] == [
            ("in_use", bool(flags)),
            ("deleted", bool(flags)),
        ]
    (line,) = objects((await cli("rm", store, "old", "--json")).stdout)
    assert line["outcome"] == "already_deleted"


@pytest.mark.parametrize(
    "words",
    [
        "salvage store chat postgresql://u:secret@127.0.0.1/db",
        "salvage store chat ./backup",
        "salvage store chat --to memory:",
        "salvage store chat .. --to new",
        "copy store memory:",
        "copy store new ..",
        "import memory: good",
        "import new bad",
        "import new good --as ..",
        "rm store chat ..",
    ],
)
async def test_a_mistaken_command_changes_nothing(harness, tmp_path, monkeypatch, words):
    await add_batches(harness, 1)
    (tmp_path / "good").write_bytes(SAMPLE)
    (tmp_path / "bad").write_bytes(b"nope\n")
    monkeypatch.chdir(tmp_path)
    result = await cli(*words.split())
    assert result.exit_code != 0 and "secret" not in result.output
    assert await ids_in(harness) == ["chat"] and not (tmp_path / "new").exists()
