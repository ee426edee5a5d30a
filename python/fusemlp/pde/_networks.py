"""Makes, scales and widens the networks that stand for a solution."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..layers import Dense, Residual
from ..network import MLP
from ..outputs import Gaussian
from ._expressions import Array
from ._problem import DifferentialProblem, ResidualTerm

# The width of the layers, and the number of residual layers after the first three.
Size = tuple[int, int]


def rms(values: Array) -> Array:
    return np.sqrt(np.mean(np.square(values), axis=0))


def new_network(problem: DifferentialProblem, size: Size, rng: np.random.Generator) -> MLP:
    width, added = size
    hidden: list[Dense | Residual] = [Dense(width, x) for x in ("sin", "tanh", "tanh")]
    hidden += [Residual([Dense(width, "tanh")])] * added
    inputs, output = len(problem.domain.variables), Gaussian(len(problem.functions))
    net = MLP(inputs, hidden, output, dtype="float64", seed=int(rng.integers(2**31)))
    net.weights[0][...] = rng.normal(0, 2.1 / inputs**0.5, (inputs, width))
    net.biases[0][...] = rng.uniform(-np.pi, np.pi, width)
    for bias in net.biases[1:-1]:
        bias[...] = rng.uniform(-0.5, 0.5, width)
    net.weights[-1][...] *= 0.1
    return net


def copy_of(net: MLP, arrays: Mapping[str, Array]) -> MLP:
    """Returns a copy in float64, in which some arrays of the state are replaced."""
    copy = MLP(net.inputs, net.hidden, net.output, dtype="float64", seed=net.seed)
    copy.threads = net.threads
    copy.load_state_dict({**net.state_dict(), **arrays})
    return copy


def scaled(net: MLP, problem: DifferentialProblem, shift: Array, scale: Array) -> MLP:
    """Returns a copy that maps the domain to (-1, 1), and its outputs to that shift and scale."""
    arrays = {"input_shift": problem.domain.centre, "input_scale": problem.domain.radius}
    arrays |= {"target_shift": shift, "target_scale": scale}
    return copy_of(net, {f"scaling.{name}": x for name, x in arrays.items()})


def rescaled(net: MLP, shift: Array, scale: Array) -> MLP:
    """Returns a copy that computes the same function, with another scaling of its outputs."""
    old_shift, old_scale = (net.state_dict()[f"scaling.target_{x}"] for x in ("shift", "scale"))
    copy = copy_of(net, {"scaling.target_shift": shift, "scaling.target_scale": scale})
    copy.weights[-1][...] *= old_scale / scale
    copy.biases[-1][...] = (copy.biases[-1] * old_scale + old_shift - shift) / scale
    return copy


def grown(net: MLP, problem: DifferentialProblem, size: Size, rng: np.random.Generator) -> MLP:
    """Returns a wider or deeper network that computes the same function."""
    large = new_network(problem, size, rng)
    places = [*range(len(net.weights) - 1), -1]
    for i in places:
        (fan_in, units), new = net.weights[i].shape, large.weights[i]
        new[:, :units] = 0
        new[:fan_in, :units], large.biases[i][:units] = net.weights[i], net.biases[i]
    for i in range(len(places) - 1, len(large.weights) - 1):
        large.weights[i][...], large.biases[i][...] = 0, 0
    return copy_of(large, {k: x for k, x in net.state_dict().items() if k.startswith("scaling.")})


def unit_sizes(term: ResidualTerm) -> Array:
    """Returns the size of each unknown, for a function of unit size that varies over the domain."""
    radius = term.domain.radius
    return np.array([1 / radius[list(x.derivative)].prod() for x in term.expression.unknowns])


def guess_scaling(problem: DifferentialProblem, rng: np.random.Generator) -> tuple[Array, Array]:
    """Guesses each function's mean and spread, from the size that would balance each term."""
    count = len(problem.functions)
    shift, scale = np.zeros(count), np.zeros(count)
    points = {x: x.draw(256, rng) for x in problem.terms}

    def linearized(term: ResidualTerm) -> tuple[Array, Array]:
        """Returns the residuals of constant functions, and their slopes by each one's size."""
        expression, at = term.expression, points[term]
        outputs = np.eye(count)[[x.output for x in expression.unknowns]]
        flat = np.tile(
            outputs @ shift * [not x.derivative for x in expression.unknowns], (len(at), 1)
        )
        units = unit_sizes(term)
        near = flat + rng.uniform(-1, 1, flat.shape) * units * (outputs @ scale)
        slopes = expression.slopes(at, near, problem.guesses)[0] * units
        residuals = np.nan_to_num(
            expression.residuals(at, flat, problem.guesses), posinf=0, neginf=0
        )
        return residuals, (slopes if flat.shape[1] == 1 else abs(slopes)) @ outputs

    stated: list[list[float]] = [[] for _ in range(count)]  # values that conditions give
    for term in problem.conditions:
        first, *others = term.expression.unknowns
        if not (others or first.derivative):
            residuals, slopes = linearized(term)
            if (slope := slopes[:, first.output]).all():
                stated[first.output] += list(np.resize(-residuals / slope, max(len(slope), 256)))
    shift[:], scale[:] = np.transpose([(np.mean(x or 0), np.std(x or 0)) for x in stated])
    scale[scale < 1e-12 * abs(shift)] = 0

    def balance(terms: list[ResidualTerm]) -> None:
        """Sets each scale that is still zero to the geometric mean of what the terms call for."""
        sizes = []
        for term in terms:
            residual, slopes = map(rms, linearized(term))
            residual *= residual > 1e-12 * (slopes @ abs(shift))
            with np.errstate(all="ignore"):
                sizes.append(np.log((residual + slopes @ scale) / slopes))
        logarithms = np.ma.masked_invalid(np.reshape(sizes, (-1, count)))
        scale[:] = np.where(scale > 0, scale, np.exp(logarithms.mean(axis=0).filled(-np.inf)))

    # A spread far below what the sources cause is rounding, as in sin(pi x) at x = 1.
    spread, scale[:] = scale.copy(), 0
    for term in problem.terms:
        before = scale.copy()
        scale[:] = 0
        balance([term])
        scale[:] = np.maximum(before, scale)
    floor, scale[:] = 1e-9 * scale, spread
    for terms in [problem.conditions, *[problem.terms] * count]:
        balance(terms)
        scale[scale < floor] = 0
    scale[:] = np.where(scale > 0, scale, 1e9 * floor)
    return shift, np.where(scale > 0, scale, np.where(shift, abs(shift), 1))


def biot_numbers(
    problem: DifferentialProblem, shift: Array, scale: Array, rng: np.random.Generator
) -> Array:
    """Returns the largest share of each function's value in a condition, beside its slopes."""
    numbers = np.zeros(len(scale))
    for term in problem.conditions:
        unknowns, units, points = term.expression.unknowns, unit_sizes(term), term.draw(32, rng)
        outputs = np.eye(len(scale))[[x.output for x in unknowns]]
        is_value = np.array([not x.derivative for x in unknowns])
        near = np.tile(outputs @ shift * is_value + outputs @ scale * units, (len(points), 1))
        sizes = rms(term.expression.slopes(points, near, problem.guesses)[0]) * units
        totals = sizes @ outputs
        numbers = np.maximum(numbers, (sizes * is_value) @ outputs / np.where(totals, totals, 1))
    return numbers
