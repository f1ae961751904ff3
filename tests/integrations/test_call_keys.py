"""The recipe for a call's key is stored, so a paused turn depends on it after an upgrade."""

from harness_replay.seam import call_key


def test_the_order_of_the_arguments_does_not_change_the_key():
    key = call_key("refund", {"order": 3, "amount": {"cents": 5, "currency": "é"}})
    assert key == call_key("refund", {"amount": {"currency": "é", "cents": 5}, "order": 3})
    assert key == "refund-9365618d28d2bca1b9c9-1"


def test_equal_calls_are_numbered():
    first = call_key("refund", {"order": 3})
    assert call_key("refund", {"order": 3}, {first}) == first[:-1] + "2"
