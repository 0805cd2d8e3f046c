"""Deterministic shuffling of the training examples into batches."""

import numpy as np

# Compiling the train step for one more length takes about as long as training on this many tokens.
COMPILATION_COST_IN_TOKENS = 10_000


def get_epoch_order(example_count: int, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """Return the shuffled example indices of an epoch, of shape [step_count, batch_size].

    The last batch is padded with examples of the first. `seed` assigns each example to a column, and each
    epoch shuffles within the columns. A host that loads a subset of the columns therefore reads the same
    examples in every epoch, and the order does not depend on the number of hosts.
    """
    step_count = -(-example_count // batch_size)
    shape = (step_count, batch_size)
    base_order = np.resize(np.random.default_rng([seed % 2**64, 0]).permutation(example_count), shape)
    is_padding = np.arange(base_order.size).reshape(shape) >= example_count
    sort_keys = np.random.default_rng([seed % 2**64, 1 + epoch]).random(shape) + is_padding
    order = np.take_along_axis(base_order, sort_keys.argsort(0), 0)
    return np.where(is_padding, order[0], order)


def order_by_length(
    lengths: np.ndarray, batch_size: int, seed: int, epoch: int
) -> tuple[np.ndarray, np.ndarray]:
    """Shuffle as `get_epoch_order` does, but batch examples of similar `lengths` together.

    Returns:
        The example indices, of shape [step_count, batch_size], and the padded length of each batch.
    """
    if np.ptp(lengths) == 0:
        order = get_epoch_order(len(lengths), batch_size, seed, epoch)
        return order, np.full(len(order), lengths[0])
    permutation = np.random.default_rng([seed % 2**64, 0]).permutation(len(lengths))
    longest_first = permutation[np.argsort(-lengths[permutation], kind="stable")]
    padded_lengths = _merge_rare_lengths(lengths[longest_first[::batch_size]], batch_size)
    buckets = np.split(longest_first, batch_size * (1 + np.flatnonzero(np.diff(padded_lengths))))
    order = np.concatenate(
        [bucket[get_epoch_order(len(bucket), batch_size, seed, epoch)] for bucket in buckets]
    )
    shuffled_batches = np.random.default_rng([seed % 2**64, 1 + epoch, 1]).permutation(len(order) - 1)
    batch_indices = np.append(shuffled_batches, len(order) - 1)  # the partial batch stays last
    return order[batch_indices], padded_lengths[batch_indices]


def _merge_rare_lengths(batch_lengths: np.ndarray, batch_size: int) -> np.ndarray:
    """Round a length up to the next one wherever the extra padding costs less than its compilation.

    >>> _merge_rare_lengths(np.array([32, 24, 8, 8]), batch_size=1000).tolist()
    [32, 32, 8, 8]
    """
    merged_lengths = batch_lengths.copy()
    while len(unique_lengths := np.unique(merged_lengths)) > 1:
        batch_counts = np.bincount(merged_lengths)[unique_lengths[:-1]]
        padding_costs = np.diff(unique_lengths) * batch_size * batch_counts
        cheapest_index = padding_costs.argmin()
        if padding_costs[cheapest_index] >= COMPILATION_COST_IN_TOKENS:
            break
        merged_lengths[merged_lengths == unique_lengths[cheapest_index]] = unique_lengths[cheapest_index + 1]
    return merged_lengths
