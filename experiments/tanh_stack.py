"""`transfer_learn`: adapt a stack of tanh layers to a related task, for each number of frozen layers.

python experiments/tanh_stack.py
"""

import numpy as np

import flaxtune as ft


def main(epochs: int = 500) -> None:
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=shape) / np.sqrt(shape[0]) for shape in [(4, 16), (16, 16), (16, 2)]]
    x = rng.normal(size=(200, 4))
    # The new task shares the first layer, differs a little in the second, and has a new head.
    hidden = np.tanh(np.tanh(x @ weights[0]) @ (weights[1] + rng.normal(size=(16, 16)) / 8))
    y = hidden @ rng.normal(size=(16, 2)) / 4

    for n_frozen in range(len(weights)):
        result = ft.transfer_learn(weights, x, y, n_frozen=n_frozen, epochs=epochs, lr=0.2)
        print(
            f"{n_frozen} frozen, {result.trainable_params} of {result.total_params} parameters trainable: "
            f"loss {result.initial_loss:.4f} to {result.final_loss:.4f}"
        )


if __name__ == "__main__":
    main()
