"""Compares the predicted distributions with SciPy's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

import fusemlp as fm
from cases import OUTPUTS, problem
from fusemlp._engine import special as kernels
from fusemlp.reference.activations import log_softmax as reference_log_softmax

LEVELS = [1e-6, 0.1, 0.5, 0.77, 1 - 1e-6]


def softplus(z):
    return np.logaddexp(0, z)


def constant(output, z):
    """Returns the distribution of one row whose linear outputs are z."""
    net = fm.MLP(1, [], output, dtype="float64")
    net.biases = [z]
    return net.predict_distribution([[0]])


@pytest.mark.parametrize(
    ("output", "law"),
    [
        (fm.Gaussian(2), stats.norm),
        (fm.Gaussian(2, True, 0.1), lambda z: stats.norm(z[:, :2], 0.1 + softplus(z[:, 2:]))),
        (fm.Laplace(2), stats.laplace),
        (fm.Poisson(2), lambda z: stats.poisson(np.exp(z))),
        (fm.Bernoulli(2), lambda z: stats.bernoulli(special.expit(z))),
    ],
)
def test_moments_quantiles_densities_and_samples_match_scipy(output, law):
    net, X, y = problem(output=output, dtype="float64")
    found, wanted = net.predict_distribution(X), law(net.linear_outputs(X))
    assert_allclose(found.mean(), wanted.mean())
    assert_allclose(found.std(), wanted.std())
    quantiles = np.stack([wanted.ppf(level) for level in LEVELS], axis=1)
    assert_allclose(found.quantile(LEVELS), quantiles, atol=1e-8)
    density = wanted.logpdf if hasattr(wanted.dist, "pdf") else wanted.logpmf
    assert_allclose(found.log_prob(y), density(y).sum(axis=1))
    scores = (found.sample(1000, seed=0) - wanted.mean()) / wanted.std()
    assert abs(scores.mean(axis=0)).max() < 0.15
    assert scores.std() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("rate", [1e-9, 0.3, 80, 90, 5e3, 9e4, 2e5, 1e9])
def test_poisson_quantiles_hold_at_any_rate(rate):
    found = constant(fm.Poisson(), [np.log(rate)]).quantile(LEVELS)[0]
    assert_allclose(found, stats.poisson.ppf(LEVELS, rate), rtol=1e-5 if rate > 1e5 else 0)


@pytest.mark.parametrize(
    ("output", "z"),
    [
        (fm.Huber(delta=0.4), [1]),
        (fm.Huber(delta=3), [-2]),
        (fm.Mixture(2), [0.3, -0.5, -2, 3, 0, 1]),
    ],
)
def test_a_density_integrates_to_its_moments_quantiles_and_samples(output, z):
    grid = np.linspace(-60, 60, 60_001)
    net = fm.MLP(1, [], output, dtype="float64")
    net.biases = [z]
    density = np.exp(net.predict_distribution(0 * grid[:, None]).log_prob(grid))
    cdf = integrate.cumulative_simpson(density, x=grid, initial=0)
    law, mean = constant(output, z), np.trapezoid(grid * density, grid)
    assert cdf[-1] == pytest.approx(1)
    assert_allclose(law.mean(), mean, atol=1e-5)
    assert_allclose(law.std() ** 2, np.trapezoid((grid - mean) ** 2 * density, grid), rtol=1e-5)
    assert_allclose(np.interp(law.quantile(LEVELS)[0], grid, cdf), LEVELS, rtol=1e-3)
    draws = law.sample(2000, seed=0)[:, 0]
    assert stats.kstest(draws, lambda y: np.interp(y, grid, cdf)).pvalue > 0.01


def test_a_mixture_of_several_outputs_picks_one_component_for_all():
    law = constant(fm.Mixture(2, 2), [0, 0, -5, -5, 5, 5, -3, -3, -3, -3])
    draws = law.sample(200, seed=0)[:, 0]
    assert_array_equal(draws[:, 0] > 0, draws[:, 1] > 0)
    part = stats.norm.logpdf(5, 5, 1e-3 + softplus(-3))
    assert_allclose(law.log_prob([[5, 5]]), np.log(0.5) + 2 * part)


def test_categorical_samples_follow_the_probabilities():
    law = constant(fm.Categorical(4), [*np.log([0.2, 0.5, 0.3]), -1e30])
    counts = np.bincount(law.sample(3000, seed=0)[:, 0], minlength=4)
    assert counts[3] == 0
    assert stats.chisquare(counts[:3], [600, 1500, 900]).pvalue > 0.01
    assert_array_equal(law.sample(9, seed=1), law.sample(9, seed=1))


@pytest.mark.parametrize(
    "name", ["categorical", "multilabel", "learned_scale", "mixture", "poisson"]
)
def test_the_loss_is_the_mean_negative_log_probability(name):
    net, X, y = problem(output=OUTPUTS[name], dtype="float64")
    assert net.loss(X, y) == pytest.approx(-net.predict_distribution(X).log_prob(y).mean())


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    "output", [fm.Gaussian(), fm.Huber(), fm.Laplace(), fm.Poisson(), fm.Mixture(3), fm.Bernoulli()]
)
def test_one_output_has_no_axis_of_its_own(output, rows):
    net, X, y = problem(output=output, rows=rows)
    law = net.predict_distribution(X)
    for values in (net.predict(X), law.mean(), law.std(), law.quantile(0.3), law.log_prob(y)):
        assert values.shape == (rows,)
    assert (law.sample().shape, law.sample(2).shape) == ((rows,), (2, rows))
    assert law.quantile([0.3]).shape == (rows, 1)


def test_quantiles_are_learned_and_never_cross():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (4000, 1))
    y = X[:, 0] + rng.normal(size=4000)
    net = fm.MLP(1, [8], fm.Quantile([0.1, 0.5, 0.9]), seed=0)
    net.fit(X, y, epochs=20, optimizer=fm.Adam(fm.Cosine(0.02)))
    assert_allclose((y[:, None] < net.predict(X)).mean(axis=0), [0.1, 0.5, 0.9], atol=0.02)
    assert (np.diff(net.predict(rng.normal(0, 1e4, (500, 1)))) >= 0).all()
    between = net.predict_distribution(X).quantile(0.3)
    assert_allclose(between, net.predict(X)[:, :2].mean(axis=1), atol=1e-5)


@pytest.mark.parametrize("output", [fm.Mixture(3), fm.Gaussian(learn_scale=True)])
@pytest.mark.parametrize("zeros", [0.9, 1])
def test_scales_cannot_collapse_on_targets_that_are_mostly_zero(output, zeros):
    net, X, y = problem(output=output, rows=200)
    y[: int(200 * zeros)] = 0
    history = net.fit(X, y, epochs=300, optimizer=fm.Adam(0.02))
    assert min(history.loss) >= -stats.norm.logpdf(0, 0, 1e-3) - 1e-4
    assert net.predict_distribution(X).parameters["scale"].min() >= np.float32(1e-3)


@pytest.mark.parametrize("output", [fm.Mixture(3, 2), fm.Gaussian(2, learn_scale=True)])
def test_every_row_starts_with_the_same_moderate_scale(output):
    X = np.random.default_rng(0).normal(size=(50, 8))
    start = fm.MLP(8, [32], output, seed=0).predict_distribution(X).parameters
    assert_allclose(start["scale"], 1e-3 + np.log(2), rtol=1e-6)
    assert start["location"].std(axis=0).all()


def test_what_a_distribution_lacks_is_named():
    quantiles = constant(fm.Quantile(), [0, 0, 0])
    for match, call in {
        "no mean": constant(fm.Categorical(2), [0, 0]).mean,
        "no samples": quantiles.sample,
        "outside the trained levels": lambda: quantiles.quantile(0.99),
        "levels is empty": lambda: quantiles.quantile([]),
        "no distribution": lambda: constant(OUTPUTS["custom"], [0, 0]),
        "cannot be negative": lambda: constant(fm.Poisson(), [0]).log_prob([-1]),
        "has 1 rows": lambda: constant(fm.Gaussian(), [0]).log_prob([1, 2]),
    }.items():
        with pytest.raises((TypeError, ValueError), match=match):
            call()


@pytest.mark.parametrize("width", [1, 3, 8, 17, 67])
def test_the_engine_s_softplus_and_log_softmax_match_numpy(width, engine, dtype):
    z = (np.random.default_rng(0).normal(size=(37, width)) * 30).astype(dtype)
    z[1], z[2, 0], z[3, -1] = z[1] + 1e6, np.nan, -np.inf if width > 1 else 0
    wide, close = z.astype(np.float64), {"rtol": 8 * np.finfo(dtype).eps, "atol": 1e-37}
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(kernels.softplus(z), np.logaddexp(0, wide), **close)
        wanted = reference_log_softmax(wide)
    np.testing.assert_allclose(kernels.log_softmax(z), wanted, close["rtol"], close["rtol"])


def test_log_loss_is_refused_before_training_for_an_output_without_a_density():
    net = fm.MLP(1, [], fm.Tweedie(), seed=0)
    with pytest.raises(ValueError, match="'log_loss' is not one for a Tweedie"):
        net.fit([[0], [1]], [1, 2], epochs=1, metrics=["log_loss"])
