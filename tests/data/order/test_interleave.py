import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.data.order.interleave import Interleave

parts = st.lists(st.integers(0, 12) | st.integers(0, 10**5), min_size=1, max_size=7).filter(any)
quickly = settings(deadline=None, max_examples=40, derandomize=True)


@quickly
@given(parts, st.sampled_from([0, 10**12]))
def test_any_stretch_holds_each_share_to_within_two(parts, start):
    turns = Interleave(parts).between(start, start + 9000)
    for source, part in enumerate(parts):
        ahead = np.cumsum(np.append(0, (turns == source) - part / sum(parts)))
        assert np.ptp(ahead) < 2


@pytest.mark.slow
@quickly
@given(parts, st.integers(0, 20_000))
def test_a_place_is_found_without_the_turns_before_it(parts, place):
    turns = Interleave(parts).between(0, place + 50)
    assert Interleave(parts).between(place, place + 50).tolist() == turns[place:].tolist()
    counts = np.bincount(turns[:place], minlength=len(parts))
    assert Interleave(parts).counts(place) == counts.tolist()
