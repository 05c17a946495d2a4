import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hta_replay.analysis.nesting import parents

spans = st.tuples(st.integers(0, 1), st.integers(0, 12), st.integers(0, 8))


@given(st.lists(spans, max_size=14))
def test_the_parent_is_the_last_to_begin_of_those_still_open(events):
    keys = [(start, -length, index) for index, (_, start, length) in enumerate(events)]

    def expected(own):
        around = [
            key
            for key, (thread, start, length) in zip(keys, events, strict=True)
            if thread == events[own][0] and key < keys[own] and start + length > events[own][1]
        ]
        return max(around)[2] if around else -1

    thread, start, length = np.array(events, dtype=np.int64).reshape(-1, 3).T
    assert parents(thread, start, start + length).tolist() == [*map(expected, range(len(events)))]
