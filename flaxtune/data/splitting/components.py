"""Connected components of the graphs that link duplicate or related examples."""

import numpy as np
from numpy.typing import ArrayLike


def label_connected_components(node_count: int, edges: ArrayLike) -> np.ndarray:
    """Return, for each node of an undirected graph, the lowest node index in its connected component.

    Args:
        node_count: the number of nodes.
        edges: pairs of node indices, of shape [edge_count, 2].

    >>> label_connected_components(5, [(4, 2), (2, 1)]).tolist()
    [0, 1, 1, 3, 1]
    """
    sources, targets = np.asarray(edges, np.intp).reshape(-1, 2).T
    if (sources == targets).all():
        return np.arange(node_count)

    # Imported on demand, so that a dataset without duplicates or groups does not pay for the import.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(sources)), (sources, targets)), shape=(node_count, node_count))
    _, component_ids = connected_components(graph, directed=False)
    _, lowest_nodes = np.unique(component_ids, return_index=True)
    return lowest_nodes[component_ids]
