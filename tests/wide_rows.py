"""Compares an imported network with its source, on rows from tiny to huge."""

import numpy as np

from cases import answers


def assert_same_on_wide_rows(net, source, largest=1e18):
    """`source` takes float64 rows, and computes in float64 or in the network's type."""
    rng = np.random.default_rng(7)
    for size in np.geomspace(1e-9, largest, 14):
        X = np.float32(size * rng.normal(size=(40, net.inputs))).astype(np.float64)
        wanted = np.reshape(source(X.copy()), (len(X), -1))
        # A sum whose terms cancel has the rounding error of those terms.
        nearby = (source(X * rng.normal(1, 1e-6, X.shape)).reshape(wanted.shape) for _ in "abc")
        noise = np.max([abs(x - wanted) for x in nearby], axis=(0, 2))[:, None]
        room = 30 * noise + 1e-4 * abs(wanted).max(axis=0) + 1e-5
        gaps = abs(answers(net, X).reshape(wanted.shape) - wanted)
        assert (gaps <= room).all(), f"off by {gaps.max():.3g} on rows of size {size:.0e}"
