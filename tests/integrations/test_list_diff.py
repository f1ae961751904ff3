import random

import pytest

from harness_replay.seam import apply_diff, diff_lists


def test_a_splice_turns_any_list_into_any_other():
    chance = random.Random(6)
    for _ in range(2000):
        old, new = (chance.choices("abcde", k=chance.randrange(9)) for _ in range(2))
        texts = old[:]
        apply_diff(texts, diff_lists(old, new))
        assert texts == new


def test_only_what_changed_is_spelled_out():
    old = [str(n) for n in range(1000)]
    assert diff_lists(old, [*old[10:500], "new", *old[501:]]) == [(10, 500), "new", (501, 1000)]


@pytest.mark.parametrize("piece", [(0, 3), (-1, 1), (1, 1)])
def test_a_range_that_is_not_there_is_refused(piece):
    texts = ["a", "b"]
    with pytest.raises(ValueError, match="no earlier note"):
        apply_diff(texts, ["c", piece])
    assert texts == ["a", "b"]
