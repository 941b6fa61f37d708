"""`accepts` around functions of SciPy, pandas, matplotlib and `datasets`, against the same functions on NumPy."""

import subprocess
import sys
import textwrap

import datasets
import jax.numpy as jnp
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.signal
import scipy.stats
import torch

import tensorbridge as bridge

matplotlib.use("agg")

X = np.random.default_rng(0).normal(size=(6, 6)).astype("f4")
CALLERS = pytest.mark.parametrize("make", [torch.tensor, jnp.array], ids=["torch", "jax"])
in_numpy = bridge.accepts("numpy")

SCIPY = {
    "svd": lambda x: (scipy.linalg.svd, x),
    "gaussian_filter": lambda x: (scipy.ndimage.gaussian_filter, x, 1.5),
    "find_peaks": lambda x: (scipy.signal.find_peaks, x[0]),
    "linear_sum_assignment": lambda x: (scipy.optimize.linear_sum_assignment, x),
    "mode": lambda x: (scipy.stats.mode, x),
    "linregress": lambda x: (scipy.stats.linregress, x[0], x[1]),
}


@CALLERS
@pytest.mark.parametrize("name", SCIPY)
@pytest.mark.filterwarnings("ignore::tensorbridge.LossyConversionWarning", "ignore::tensorbridge.HostSyncWarning")
def test_scipy(name, make):
    (function, *plain), (_, *given) = SCIPY[name](X), SCIPY[name](make(X))
    found, expected = in_numpy(function)(*given), function(*plain)
    first = found[0] if isinstance(found, tuple) else found
    assert type(first) is type(given[0]) and (type(found) is type(expected) or found is first)
    bridge.testing.assert_close(found, expected, check_dtype=False)


@CALLERS
def test_pandas(make):
    def report(values, groups):
        frame = pd.DataFrame(values).add_prefix("feature ")
        return frame.groupby(groups).mean(), frame.corr()["feature 0"], pd.cut(values[0], 2), frame.columns.to_numpy()

    groups = np.int32([0, 1, 0, 1, 2, 2])
    found, expected = in_numpy(report)(make(X), make(groups)), report(X, groups)
    pd.testing.assert_frame_equal(found[0], expected[0])
    pd.testing.assert_series_equal(found[1], expected[1])
    pd.testing.assert_extension_array_equal(found[2], expected[2])
    assert found[3].tolist() == expected[3].tolist()


@CALLERS
def test_matplotlib(make):
    def draw(image):
        figure, axes = plt.subplots(1, 2, figsize=(2, 1))
        return figure, axes, axes[0].imshow(image), axes[1].plot(image[0])

    def pixels(figure, axes, *artists):
        axes[1].set_title("still an Axes")
        figure.canvas.draw()
        drawn = np.array(figure.canvas.buffer_rgba())
        plt.close(figure)
        return drawn

    assert np.array_equal(pixels(*in_numpy(draw)(make(X))), pixels(*draw(X)))


def test_a_metric_of_a_datasets_column():
    @bridge.accepts("numpy", arrays=("truth", "guess"), mixed="follow")
    def accuracy(truth, guess):
        return np.mean(truth == guess)

    table = datasets.Dataset.from_dict({"truth": [1, 0, 1, 1], "guess": [1, 0, 1, 0]})
    assert accuracy(table["truth"], table["guess"]) == accuracy(table["truth"], torch.tensor([1, 0, 1, 0])) == 0.75


def test_functions_of_a_script_under_joblib(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent("""
        import joblib, pandas as pd, scipy.ndimage, torch
        from matplotlib.figure import Figure
        import tensorbridge as bridge

        def study(x):
            counts, edges, _ = Figure().subplots().hist(x, 3)
            return scipy.ndimage.uniform_filter1d(x, 3), counts, pd.Series(x).describe()

        wrapped = bridge.accepts("numpy")(study)

        @bridge.accepts("numpy", arrays="weights", mixed="follow")
        def weighted(x, weights):
            return x @ weights

        rows = torch.arange(8.0, dtype=torch.float64).reshape(2, 4) ** 2
        wrapped(rows[0]), weighted(rows[0], [1, 1, 1, 1])
        with joblib.Parallel(2) as parallel:
            found = parallel(joblib.delayed(wrapped)(row) for row in rows)
            sums = parallel(joblib.delayed(weighted)(row, [1, 1, 1, 1]) for row in rows)
        for row, total, (smooth, counts, summary) in zip(rows, sums, found):
            expected = study(row.numpy())
            assert torch.equal(smooth, torch.tensor(expected[0])) and torch.equal(counts, torch.tensor(expected[1]))
            assert summary.equals(expected[2]) and torch.equal(total, row.sum())
        """)
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
