"""One SciPy routine serves NumPy, torch, JAX and TensorFlow through one decorator."""

import jax.numpy as jnp
import numpy as np
import tensorflow as tf
import torch
from scipy import ndimage
from sklearn.datasets import load_sample_image

import tensorbridge as bridge


@bridge.accepts("numpy")
def edges(image, sigma=2.0):
    """The strength of the edges in a grey image."""
    return ndimage.gaussian_gradient_magnitude(image, sigma)


if __name__ == "__main__":
    photograph = load_sample_image("china.jpg").mean(-1, dtype=np.float32)
    expected = ndimage.gaussian_gradient_magnitude(photograph, 2.0)
    for make in (np.array, torch.tensor, jnp.array, tf.constant):
        image = bridge.wait(make(photograph))
        result = edges(image)
        assert type(result) is type(image)
        np.testing.assert_array_equal(np.asarray(result), expected)
        print(f"{bridge.backend_of(image):>10} in, {bridge.backend_of(result):>10} out: the same as SciPy's")
