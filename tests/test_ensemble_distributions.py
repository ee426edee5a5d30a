"""The distribution of an ensemble is the mixture of its members' distributions."""

import numpy as np
import pytest
from scipy import integrate, stats

import fusemlp as fm
from cases import OUTPUTS, assert_close, targets_for
from ensembles import WEIGHTS, members

SHARES = np.divide(WEIGHTS, sum(WEIGHTS))
FAMILIES = ["gaussian", "learned_scale", "laplace", "huber", "mixture", "poisson", "multilabel"]


def laws(output, rows=4):
    """Returns the mixture, and each member's distribution."""
    nets, X = members(output)
    mixture = fm.Ensemble(nets, WEIGHTS).predict_distribution(X[:rows])
    return mixture, [net.predict_distribution(X[:rows]) for net in nets]


@pytest.mark.parametrize("name", [*FAMILIES, "categorical"])
def test_the_density_is_the_weighted_mean_of_the_densities(name):
    mixture, each = laws(OUTPUTS[name])
    y = targets_for(OUTPUTS[name], 4, np.random.default_rng(1))
    densities = np.exp([x.log_prob(y).astype(float) for x in each])
    assert_close(mixture.log_prob(y), np.log(SHARES @ densities), "float32")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_variance_includes_the_disagreement(name):
    mixture, each = laws(OUTPUTS[name])
    means, spreads = np.array([(x.mean(), x.std()) for x in each], float).swapaxes(0, 1)
    mean = np.average(means, 0, SHARES)
    assert_close(mixture.mean(), mean, "float32")
    variance = np.average(spreads**2 + (means - mean) ** 2, 0, SHARES)
    assert_close(mixture.std(), np.sqrt(variance), "float32")


def unfitted(output, biases):
    """Returns the distribution, for one row, of members whose linear outputs are those."""
    nets = [fm.MLP(1, [], output, seed=0, dtype="float64") for _ in biases]
    for net, bias in zip(nets, biases, strict=True):
        net.biases[-1][:] = bias
    return fm.Ensemble(nets, WEIGHTS).predict_distribution([[0]])


@pytest.mark.parametrize(
    "output",
    [
        fm.Gaussian(),
        fm.Gaussian(learn_scale=True),
        fm.Laplace(),
        fm.Huber(delta=0.7),
        fm.Mixture(2),
    ],
    ids=repr,
)
def test_a_quantile_has_that_share_of_the_density_below_it(output):
    mixture = unfitted(output, np.random.default_rng(0).normal(0, 1.5, (3, output.width)))
    for level in (0.03, 0.5, 0.9):
        y = np.linspace(-40, mixture.quantile(level).item(), 1001)
        density = np.exp([mixture.log_prob([x]).item() for x in y])
        assert integrate.simpson(density, x=y) == pytest.approx(level, abs=3e-4)


@pytest.mark.parametrize("rates", [(0.2, 3, 40), (150, 230, 260), (1e6, 1.001e6, 1.002e6)])
def test_a_quantile_of_counts_is_the_least_that_reaches_the_level(rates):
    mixture = unfitted(fm.Poisson(), np.log(rates))
    for level in (0.01, 0.3, 0.6, 0.99):
        count = mixture.quantile(level).item()
        below, at = (SHARES @ stats.poisson.cdf(x, rates) for x in (count - 1, count))
        assert below < level <= at


def test_a_quantile_of_a_label_is_0_or_1():
    mixture = unfitted(fm.Bernoulli(), [-9, 0, 9])
    assert [mixture.quantile(x).item() for x in (0.3, 0.32)] == [0, 1]


def test_all_the_targets_of_a_sample_come_from_one_member():
    mixture = unfitted(fm.Gaussian(2), [0, 100, 200])
    chosen = (mixture.sample(4000, 0) / 100).round().astype(int).reshape(-1, 2)
    assert np.array_equal(*chosen.T)
    np.testing.assert_allclose(np.bincount(chosen[:, 0]) / 4000, SHARES, atol=0.025)


def test_members_that_agree_keep_their_calibrated_quantiles():
    nets, X = members(OUTPUTS["learned_scale"])
    mixture = fm.Ensemble([nets[1]] * 2).predict_distribution(X)
    assert_close(mixture.quantile(0.9), nets[1].predict_distribution(X).quantile(0.9), "float64")


def test_quantile_outputs_are_averaged():
    mixture, each = laws(OUTPUTS["quantile"])
    for level in OUTPUTS["quantile"].levels:
        wanted = np.average([x.quantile(level) for x in each], 0, SHARES)
        assert_close(mixture.quantile(level), wanted, "float32")
