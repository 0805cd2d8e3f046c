import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flaxtune.data.batch_order import get_epoch_order, order_by_length


def test_order_depends_only_on_the_seed_and_the_epoch():
    orders = [
        get_epoch_order(50, 8, seed, epoch).tobytes() for seed, epoch in [(0, 1), (1, 0), (0, 0), (0, 1)]
    ]
    assert len(set(orders[:3])) == 3
    assert orders[0] == orders[3]


@given(st.integers(1, 60), st.integers(1, 12), st.integers(0, 9), st.integers(1, 9))
def test_each_example_occurs_once_and_keeps_its_column(example_count, batch_size, seed, epoch):
    first_order = get_epoch_order(example_count, batch_size, seed, 0)
    later_order = get_epoch_order(example_count, batch_size, seed, epoch)
    assert sorted(later_order.flat[:example_count]) == list(range(example_count))
    assert later_order.size - example_count < batch_size
    assert list(map(set, first_order.T)) == list(map(set, later_order.T))


@given(
    st.lists(st.sampled_from([8, 16, 512]), min_size=1, max_size=200), st.integers(1, 40), st.integers(0, 3)
)
def test_length_bucketing_includes_each_example_once_and_keeps_its_column(lengths, batch_size, seed):
    lengths = np.array(lengths)
    example_count = len(lengths)
    batch_size = min(batch_size, example_count)
    first_order, padded_lengths = order_by_length(lengths, batch_size, seed, 0)
    second_order, _ = order_by_length(lengths, batch_size, seed, 1)
    assert sorted(first_order.ravel()[:example_count]) == list(range(example_count))
    assert (lengths[first_order].max(1) <= padded_lengths).all()
    first_columns = first_order.ravel()[:example_count].argsort() % batch_size
    second_columns = second_order.ravel()[:example_count].argsort() % batch_size
    np.testing.assert_array_equal(first_columns, second_columns)
