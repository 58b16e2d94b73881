"""Small runs are uploaded side by side."""

import threading

import pytest

from ckptflow.commands.steps import in_lanes


def test_each_item_is_done_once_and_two_at_a_time():
    done, both = [], threading.Barrier(2, timeout=30)
    in_lanes(lambda item: done.append((item, both.wait())), range(6), 2)
    assert sorted(item for item, _ in done) == list(range(6))


def test_an_error_in_the_other_lane_is_raised():
    both, caller = threading.Barrier(2, timeout=30), threading.current_thread()

    def action(_):
        both.wait()
        if threading.current_thread() is not caller:
            raise KeyError

    with pytest.raises(KeyError):
        in_lanes(action, range(2), 2)
