import pytest

import harness_replay as hr
from harness_replay.backends.files import disk
from tests.support.events import Note, read_to_error


@pytest.mark.parametrize("caches", [True, False])
async def test_every_truncation_of_the_last_batch(sample, caches):
    await sample.write(["a", "b"])
    # As a writer leaves them that dies in its last batch.
    saved = {path: path.read_bytes() for path in (sample.root / "cache").iterdir()}
    whole = await sample.write(["c", "d"])
    for size in range(sample.sizes[0], len(whole)):
        sample.journal.write_bytes(whole[:size])
        sample.drop_caches()
        for path, data in saved.items() if caches else ():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
        assert await sample.read() == (["a", "b"], None), size
        assert sample.journal.stat().st_size == size  # A reader cuts nothing.
        if size % 5 == 0 or whole[size - 2 : size + 1].count(b"\n"):
            await sample.write(["e"])
            assert await sample.read() == (["a", "b", "e"], None), size


async def test_every_truncation_of_a_new_journal(sample):
    whole = await sample.write()
    for size in range(0, len(whole), 3):
        sample.journal.write_bytes(whole[:size])
        sample.drop_caches()
        assert await sample.read() == ([], None)
        await sample.write(["a"])
        assert await sample.read() == (["a"], None)


async def test_every_flipped_bit_is_an_error_after_the_intact_records(sample, monkeypatch):
    whole = await sample.write(["a"], ["b"])
    sample.drop_caches()
    monkeypatch.setattr(disk, "sync", lambda fd: None)  # Thousands of readers would wait for it.
    async with sample.connect(read_only=True) as harness:
        for offset in range(len(whole)):
            intact = max(0, whole.count(b"\n", 0, offset) - 2)  # After the header and the fence.
            for bit in range(8):
                spoiled = bytearray(whole)
                spoiled[offset] ^= 1 << bit
                with sample.journal.open("r+b") as file:
                    file.write(spoiled)
                seen, error = await read_to_error(harness.history("chat"))
                assert isinstance(error, hr.ReplayError), (offset, bit)
                assert len(seen) == intact, (offset, bit)


async def test_a_writer_never_cuts_or_buries_damage_at_the_end(sample):
    whole = await sample.write(["a"], ["b"])
    for offset in range(sample.sizes[0], len(whole), 1):
        spoiled = whole[:offset] + bytes([whole[offset] ^ 0x20]) + whole[offset + 1 :]
        sample.journal.write_bytes(spoiled)
        with pytest.raises(hr.ReplayReadError):
            await sample.write(["c"])
        assert sample.journal.read_bytes() == spoiled


@pytest.mark.parametrize("change", ["drop", "repeat", "swap"])
async def test_lines_out_of_place(sample, change):
    lines = (await sample.write(*"abcde")).splitlines(keepends=True)
    lines[3:5] = {"drop": lines[4:5], "repeat": lines[2:5], "swap": lines[4:2:-1]}[change]
    sample.journal.write_bytes(b"".join(lines))
    seen, error = await sample.read()
    assert (seen, type(error), error.seq) == (["a"], hr.ReplayReadError, 3)


async def test_damage_far_back_stops_a_replay_there_and_spares_later_positions(sample):
    texts = [f"{n:04}" + "x" * 2000 for n in range(1500)]
    whole = await sample.write(texts[:750], texts[750:], ["last"])
    sample.journal.write_bytes(whole.replace(b"0900x", b"0900y"))
    seen, error = await sample.read()
    assert (seen, error.seq, error.session_id) == (texts[:900], 902, "chat")
    assert await sample.read(after=902) == ([*texts[901:], "last"], None)
    async with sample.connect() as harness, harness.watch("chat") as stream:
        seen, error = await read_to_error(stream)
    assert (len(seen), type(error)) == (900, hr.ReplayReadError)


async def test_zeroed_sectors_are_unfinished_in_the_last_write_only(sample):
    whole = await sample.write(["a" * 2000], ["b" * 2000, "c" * 2000])
    sample.journal.write_bytes(whole[:1024].ljust(len(whole), b"\0"))
    # With its last lines gone, only the cache still says how far the journal was synced.
    assert "is damaged" in str((await sample.read())[1])
    sample.drop_caches()

    async def read_with_zeros_after(offset):
        start = (offset // 512 + 1) * 512
        sample.journal.write_bytes(whole[:start] + bytes(512) + whole[start + 512 :])
        return await sample.read()

    assert await read_with_zeros_after(sample.sizes[0]) == (["a" * 2000], None)
    assert isinstance((await read_with_zeros_after(1000))[1], hr.ReplayReadError)


@pytest.mark.parametrize(
    ("resave", "cause"),
    [
        (lambda data: data.replace(b"\n", b"\r\n"), "CRLF"),
        (lambda data: b"\xef\xbb\xbf" + data, "byte order mark"),
    ],
)
async def test_a_journal_that_an_editor_saved_names_the_cause(sample, resave, cause):
    sample.journal.write_bytes(resave(await sample.write(["a"])))
    assert cause in str((await sample.read())[1])


async def test_a_journal_under_another_name_is_refused(sample):
    await sample.write(["a"])
    sample.journal.rename(sample.journal.with_name("other.jsonl"))
    async with sample.connect() as harness:
        with pytest.raises(hr.ReplayReadError, match="holds session 'chat'"):
            await anext(harness.history("other"))


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda blob: blob.unlink(), hr.BlobUnavailableError),
        (lambda blob: blob.write_bytes(blob.read_bytes()[:-1]), hr.BlobIntegrityError),
        (
            lambda blob: blob.write_bytes(blob.read_bytes().replace(b"bb", b"bc")),
            hr.BlobIntegrityError,
        ),
    ],
)
async def test_a_bad_blob(sample, spoil, expected):
    await sample.write(["a"], ["b" * 2000], ["c"], limits=hr.Limits(offload_bytes=1000))
    (blob,) = (sample.root / "blobs" / "chat").iterdir()
    spoil(blob)
    seen, error = await sample.read()
    assert (seen, type(error), error.seq) == (["a"], expected, 3)


async def test_one_damaged_session_does_not_hide_the_others(sample):
    sample.journal.write_bytes((await sample.write(["a"])).replace(b'"a"', b'"b"'))
    sample.drop_caches()
    async with sample.connect() as harness:
        gate = await (await harness.session("well")).open_gate("k", "Go?")
        assert [info.state for info in await harness.sessions()] == ["damaged", "waiting"]
        assert await harness.open_gates() == [gate]
        with pytest.raises(hr.ReplayReadError):
            await harness.open_gates("chat")


@pytest.mark.parametrize("loss", ["deleted", "garbled", "stale", "foreign"])
async def test_caches_are_never_believed_wrongly(sample, tmp_path, loss):
    async def write(root, notes):
        async with hr.connect(root, events=[Note]) as harness, harness.session("chat") as session:
            await session.publish(*notes)
        return {path.name: path.read_bytes() for path in (root / "cache").iterdir()}

    def notes():
        return [Note(text="x" * 1000) for _ in range(300)]

    stale, foreign = await write(sample.root, notes()), await write(tmp_path / "other", notes())
    current = await write(sample.root, later := notes())
    files = {"deleted": {}, "stale": stale, "foreign": foreign}.get(
        loss, {name: data[:-9] + bytes(9) for name, data in current.items()}
    )
    for path in (sample.root / "cache").iterdir():
        path.unlink()
    for name, data in files.items():
        (sample.root / "cache" / name).write_bytes(data)
    async with sample.connect() as harness:
        assert (await harness.session_info("chat")).last_seq == 602
        assert await (await harness.session("chat")).publish(later[0]) == 303
