"""The engine's densities and samples, at sizes on both sides of a tile's edges."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import fusemlp as fm
from fusemlp import distributions as laws

SHAPES = [(1, 1), (1031, 1), (347, 3), (70, 8), (59, 21), (3, 513), (2, 1100)]


def numbers(shape, dtype):
    """Returns locations that are a strided view, scales, and targets."""
    rng = np.random.default_rng(0)
    wide = rng.normal(size=(shape[0], 2 * shape[1])).astype(dtype)
    return wide[:, : shape[1]], np.exp(wide[:, shape[1] :]), rng.normal(size=shape)


@pytest.mark.parametrize("shape", SHAPES)
def test_densities_match_scipy(shape, engine, dtype):
    z, scale, y = numbers(shape, dtype)
    exact, counts = z.astype(np.float64), np.floor(20 * y**2)
    for law, given, terms in [
        (laws.GaussianDistribution(z, scale), y, stats.norm.logpdf(y, exact, scale)),
        (laws.LaplaceDistribution(z, scale), y, stats.laplace.logpdf(y, exact, scale)),
        (laws.PoissonDistribution(z), counts, stats.poisson.logpmf(counts, np.exp(exact))),
        (laws.BernoulliDistribution(z), y > 0, special.log_expit(np.where(y > 0, exact, -exact))),
    ]:
        close = 100 * np.finfo(dtype).eps + 1e-12
        assert_allclose(law.log_prob(given), terms.sum(axis=1), close, close)


@pytest.mark.parametrize("shape", SHAPES)
def test_packed_and_repeated_parameters_give_what_strided_ones_do(shape, engine, dtype):
    z, scale, y = numbers(shape, dtype)
    repeated = np.broadcast_to(scale[0], shape)
    plain = laws.LaplaceDistribution(z, np.asfortranarray(repeated))
    quick = laws.LaplaceDistribution(z.copy(), repeated)
    assert_allclose(quick.quantile(0.25).reshape(shape), z + repeated * np.log(0.5), 1e-5, 1e-5)
    for method, *given in [("quantile", 0.9), ("std",), ("log_prob", y), ("sample", 3, 0)]:
        assert_array_equal(getattr(quick, method)(*given), getattr(plain, method)(*given))
    means = [laws.BernoulliDistribution(x).mean() for x in (z, z.copy())]
    assert_array_equal(*means)


@pytest.mark.parametrize("level", [1e-200, 1e-9, 0.3, 0.5, 0.9, 1 - 1e-12])
@pytest.mark.parametrize("spread", [1, 1000])
@pytest.mark.parametrize("shape", [(1, 1), (347, 3), (2, 513)])
def test_a_mixture_has_that_share_beyond_its_quantile(shape, spread, level, engine, dtype):
    rng = np.random.default_rng(0)
    means = (spread * rng.normal(size=(shape[0], 4, shape[1]))).astype(dtype)
    logits = 3 * rng.normal(size=(shape[0], 4)).astype(dtype)
    scales = np.exp(2 * rng.normal(size=means.shape)).astype(dtype)
    logits[0, :2] = -np.inf
    found = laws.MixtureDistribution(logits, means, scales).quantile(level)
    scores = (found.reshape(shape)[:, None] - means) / scales * (1 if level <= 0.5 else -1)
    shares = np.einsum("ik,ikj->ij", special.softmax(logits.astype(float), 1), special.ndtr(scores))
    assert_allclose(shares, min(level, 1 - level), 1e-7 if level < 1e-100 else 1e-11 * spread)


@pytest.mark.parametrize("scale", [0, 1e-290, 1e-20])
def test_a_mixture_of_spikes_has_its_quantiles_at_them(scale, engine):
    means = np.array([[[0.0], [1.0], [2.0]]])
    law = laws.MixtureDistribution(np.zeros((1, 3)), means, np.full_like(means, scale))
    assert_allclose(law.quantile([0.1, 0.5, 0.9]), [[0, 1, 2]], atol=1e-15)


def test_a_far_wider_component_does_not_hide_a_narrow_one(engine):
    law = laws.MixtureDistribution(
        np.zeros((1, 2)), np.zeros((1, 2, 1)), np.array([[[1], [1e200]]])
    )
    assert_allclose(law.quantile(0.3), special.ndtri(0.1))


def test_a_nan_in_a_mixture_spoils_only_its_own_quantile(engine):
    logits, means, scales = np.zeros((4, 2)), np.ones((4, 2, 1)), np.ones((4, 2, 1))
    logits[0, 0] = means[1, 0] = scales[2, 1] = np.nan
    found = laws.MixtureDistribution(logits, means, scales).quantile(0.5)
    assert_allclose(found, [np.nan, np.nan, np.nan, 1])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_mixture_matches_scipy_even_with_impossible_components(shape, engine):
    rng = np.random.default_rng(0)
    means, y = rng.normal(size=(shape[0], 4, shape[1])), rng.normal(size=shape)
    logits, scales = rng.normal(size=(shape[0], 4)), np.exp(rng.normal(size=means.shape))
    logits[0, :2] = -np.inf
    parts = stats.norm.logpdf(y[:, None], means, scales).sum(axis=2)
    wanted = special.logsumexp(parts + special.log_softmax(logits, axis=1), axis=1)
    assert_allclose(laws.MixtureDistribution(logits, means, scales).log_prob(y), wanted, 1e-12)


def test_far_tails_and_large_offsets_keep_their_digits(engine):
    one = np.ones((1, 1), np.float32)
    assert_allclose(laws.GaussianDistribution(one, one).log_prob([1e100]), -5e199)
    far = laws.GaussianDistribution(one * 2**40, one)
    assert_allclose(far.log_prob([2**40 + 0.5]), stats.norm.logpdf(0.5))
    assert far.sample(4000, seed=0).std() == pytest.approx(1, abs=0.06)
    sure = laws.BernoulliDistribution(one * -60)
    assert_allclose([sure.mean(), sure.std()], np.exp([[-60], [-30]]), 1e-6)
    assert_allclose(sure.log_prob([0]), -np.exp(-60), 1e-6)


def test_targets_in_any_form_give_the_same_density():
    z, scale, y = numbers((40, 9), np.float32)
    law, y = laws.GaussianDistribution(z, scale), np.round(abs(y) * 5)
    forms = [y.astype(x) for x in ("f2", "f4", ">f8", "g", "u1", "i8", object)]
    for given in (*forms, y.tolist(), np.asfortranarray(y), y[::-1, ::-1].copy()[::-1, ::-1]):
        assert_array_equal(law.log_prob(given), law.log_prob(y))


@pytest.mark.parametrize(
    ("value", "match"), [(np.nan, "NaN"), (np.inf, "infinit"), (-1, "negative")]
)
def test_a_bad_target_is_named_wherever_it_lies(value, match, engine):
    y = np.ones((301, 3))
    y[-1, -1] = value
    with pytest.raises(ValueError, match=match) as error:
        laws.PoissonDistribution(np.zeros((301, 3))).log_prob(y)
    assert "row 300, column 2" in str(error.value)


@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (2, 600)])
@pytest.mark.parametrize(
    ("kind", "truth"),
    [(laws.GaussianDistribution, stats.norm), (laws.LaplaceDistribution, stats.laplace)],
)
def test_samples_are_independent_and_follow_their_distribution(kind, truth, shape, engine):
    z, scale, _ = numbers(shape, np.float64)
    draws = kind(z, scale).sample(60_000 // z.size, seed=0).reshape(-1, *shape)
    noise = ((draws - z) / scale).ravel()
    assert len(np.unique(noise)) == len(noise)
    assert stats.ks_1samp(noise, truth.cdf, method="asymp").pvalue > 1e-5
    assert 20 < (abs(noise) > truth.isf(5e-4)).sum() < 110
    for values in (noise, abs(noise)):
        power = abs(np.fft.rfft(stats.zscore(values))) ** 2
        correlations = np.fft.irfft(power)[1:] / len(values)
        assert abs(correlations).max() < 7 / np.sqrt(len(values))


def test_a_seed_repeats_its_samples_and_a_generator_moves_on():
    law, rng = (
        laws.GaussianDistribution(*numbers((50, 3), np.float32)[:2]),
        np.random.default_rng(1),
    )
    assert_array_equal(law.sample(seed=rng), law.sample(seed=1))
    for other in (rng, 2, None):
        assert not np.isin(law.sample(seed=other), law.sample(seed=1)).any()


@pytest.mark.parametrize(
    "output", [fm.Gaussian(3, True), fm.Laplace(), fm.Mixture(3, 2), fm.Bernoulli(5), fm.Poisson(2)]
)
def test_results_do_not_depend_on_the_threads(output):
    X = np.random.default_rng(0).normal(size=(30_001, 5))
    law, y = fm.MLP(5, [], output, seed=0).predict_distribution(X), X[:, : output.outputs] > 0
    found = []
    for count in (1, 2, 3):
        law._threads = (count, False, False)
        found.append([law.log_prob(y), law.sample(2, seed=0), law.mean(), law.std()])
    np.testing.assert_equal(found[1:], found[:1] * 2)


@pytest.mark.parametrize("classes", [3, 21])
def test_class_probabilities_do_not_depend_on_the_threads(classes):
    logits = np.random.default_rng(0).normal(size=(30_001, classes))
    alone, shared = (laws.CategoricalDistribution(logits) for _ in range(2))
    shared._threads = (3, False, False)
    assert_array_equal(alone.log_prob(logits.argmax(1)), shared.log_prob(logits.argmax(1)))


@pytest.mark.parametrize("delta", [0.05, 1, 5])
def test_huber_samples_fill_its_quantiles(delta):
    law, levels = (
        laws.HuberDistribution(np.ones((1, 1)), np.ones((1, 1)), delta),
        np.arange(1, 20) / 20,
    )
    below = (law.sample(40_000, seed=0) < law.quantile(levels)).mean(axis=0)
    assert_allclose(below, levels, atol=0.012)


def test_poisson_samples_follow_small_and_large_rates(engine):
    rates = np.array([1e-30, 0.02, 0.7, 5, 31.9, 32.1, 900, 1e9, 60, 1e14])
    draws = laws.PoissonDistribution(np.log(rates).reshape(2, 5)).sample(40_000, seed=0)
    assert draws.dtype == np.int64
    edges = np.floor(rates + np.sqrt(rates) * np.c_[[-3, -1, 0, 1, 3]])
    wanted = stats.poisson.cdf(edges, rates)
    found = (draws.reshape(-1, 1, 10) <= edges).mean(axis=0)
    assert (abs(found - wanted) <= 5 * np.sqrt(wanted * (1 - wanted) / 40_000)).all()
