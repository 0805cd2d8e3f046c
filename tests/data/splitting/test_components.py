import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flaxtune.data.splitting.components import label_connected_components

NODE_COUNT = 20
NODES = st.integers(0, NODE_COUNT - 1)


@given(st.lists(st.tuples(NODES, NODES), max_size=40))
def test_each_label_is_the_lowest_reachable_node(edges):
    is_reachable = np.eye(NODE_COUNT, dtype=bool)
    for source, target in edges:
        is_reachable[source, target] = True
        is_reachable[target, source] = True
    is_reachable = np.linalg.matrix_power(is_reachable, NODE_COUNT)
    np.testing.assert_array_equal(label_connected_components(NODE_COUNT, edges), is_reachable.argmax(1))


@pytest.mark.parametrize("edges", [[], [(1, 1)]])
def test_scipy_is_not_imported_unless_an_edge_joins_two_nodes(monkeypatch, edges):
    monkeypatch.setitem(sys.modules, "scipy.sparse", None)
    assert label_connected_components(3, edges).tolist() == [0, 1, 2]
