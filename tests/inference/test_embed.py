"""`Run.embed`."""

import numpy as np
import pytest


@pytest.mark.slow
def test_embeddings_are_the_inputs_of_the_linear_head(linear_head_run, splits):
    images = splits["test"][0][:5]
    model = linear_head_run.model
    expected = model.middle(model.first(images / 255))
    np.testing.assert_allclose(linear_head_run.embed(images), expected, atol=1e-5)
