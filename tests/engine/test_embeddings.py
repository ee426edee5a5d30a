"""The layers for tables: against finite differences, the reference and ONNX Runtime."""

import numpy as np
import pytest

import fusemlp as fm
from cases import EMBEDDINGS, GRIDS, NUMBER_EMBEDDINGS, assert_close, bits, onnx_session, problem
from checks import assert_gradients_match_differences, assert_matches_reference
from fusemlp import reference


def table(rows=37, **settings):
    """Its last three columns are codes, with unknown ones among them."""
    net, X, y = problem(EMBEDDINGS, rows=rows, **settings)
    X[:, -3:] = np.random.default_rng(0).integers(-1, [4, 41, 2], (rows, 3))
    X[0, -3:] = 0.5, 1e30, -0.5
    return net, X, y


@pytest.mark.parametrize("hidden", [NUMBER_EMBEDDINGS, GRIDS])
def test_number_gradients_match_finite_differences(hidden):
    assert_gradients_match_differences(*problem(hidden))


def test_category_gradients_match_finite_differences():
    net, X, y = table()
    model = reference.Network(net)
    values = model.parameters["hidden.0.table1"]
    direction = np.random.default_rng(0).normal(size=values.shape)
    slope = (model.gradients(X, y)["hidden.0.table1"] * direction).sum()
    before = model.loss(X, y)
    values += 1e-7 * direction
    assert slope == pytest.approx((model.loss(X, y) - before) / 1e-7, rel=1e-4)


@pytest.mark.parametrize("batch_size", [1, 16, 600])
def test_the_engine_matches_the_reference(engine, dtype, batch_size):
    results = []
    for threads in (1, 3):
        net, X, y = table(batch_size + 21, dtype=dtype, threads=threads)
        assert_close(net.linear_outputs(X), reference.Network(net).linear_outputs(X), dtype)
        X[:, -3:] = np.where(X[:, -3:] < [3, 40, 1], np.floor(X[:, -3:]), -1)
        assert_matches_reference(net, X, y, batch_size=batch_size, l2=0.01)
        results.append(bits(net))
    assert results[0] == results[1]


@pytest.mark.parametrize("batch_size", [1, 16, 600])
def test_grids_match_the_reference(engine, dtype, batch_size):
    results = []
    for threads in (1, 3):
        net, X, y = problem(GRIDS, rows=batch_size + 21, dtype=dtype, threads=threads)
        assert_matches_reference(net, X, y, batch_size=batch_size, l2=0.01, max_norm=2)
        results.append(bits(net))
    assert results[0] == results[1]


def test_a_grid_is_linear_between_its_points_and_flat_outside():
    net = fm.MLP(1, [fm.GridEmbedding(1, 1, [1, 2])], fm.Gaussian())
    net.parameters["hidden.0.grid0.weight"][:, 0] = [0, 100]
    net.parameters["hidden.0.grid1.weight"][:, 0] = [4, 8, 0]
    X = np.array([[-1e30], [-1], [-0.5], [0], [0.75], [1], [1e30]])
    np.testing.assert_allclose(net.activations(X)[0][:, 1], [4, 4, 31, 58, 89.5, 100, 100])


@pytest.mark.parametrize(
    "settings", [{"pieces": 4}, {"pieces": []}, {"pieces": [0]}, {"std": [1]}, {"rate_factor": -1}]
)
def test_a_malformed_grid_is_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        fm.GridEmbedding(2, **settings)


@pytest.mark.parametrize("make", [table, lambda: problem(GRIDS)])
def test_onnx_runtime_agrees(make, tmp_path):
    net, X, _ = make()
    net.to_onnx(tmp_path / "net.onnx")
    found = onnx_session(tmp_path / "net.onnx").run(["probabilities"], {"X": X})
    assert_close(found[0], net.predict_proba(X), "float32")


def test_piecewise_ramps_stay_where_they_are():
    net = fm.MLP(1, [fm.PiecewiseEmbedding(1, 1, 4)], fm.Gaussian(), seed=0)
    X = np.array([[-2], [-1], [-0.75], [0], [1], [2]])
    net.fit(X, X**2, epochs=3)
    net.parameters["hidden.0.map"][:] = 1
    np.testing.assert_allclose(net.activations(X)[0][:, 1], [-4, -4, -3, 0, 4, 4])


@pytest.mark.parametrize("layer", [fm.CategoryEmbedding([2, 2, 2]), fm.PeriodicEmbedding(3)])
def test_a_layer_cannot_embed_more_columns_than_it_has(layer):
    with pytest.raises(ValueError, match="embeds 3 columns, but it is given only 2"):
        fm.MLP(2, [layer], fm.Gaussian())


def test_fixed_ramps_do_not_count_in_the_clipped_norm():
    net, X, y = problem([fm.PiecewiseEmbedding(11)], dtype="float64")
    before = net.state_dict()
    net.fit(X, y, epochs=1, optimizer=fm.SGD(1.0), clip_norm=1e-3)
    moves = [((net.parameters[name] - x) ** 2).sum() for name, x in before.items()]
    assert np.sqrt(sum(moves)) == pytest.approx(1e-3)


@pytest.mark.parametrize("kind", [fm.PeriodicEmbedding, fm.PiecewiseEmbedding])
def test_settings_after_the_sizes_must_be_named(kind):
    with pytest.raises(TypeError, match="positional"):
        kind(2, 3, 16, 0.5)
