"""Differential equations. Each solve ends by its tolerance or after some rounds, never by time."""

import itertools
import pickle
import warnings

import numpy as np
import pytest
import sympy as sp
from sympy.physics.units import meter
from sympy.utilities.lambdify import implemented_function

import fusemlp as fm
from fusemlp import pde
from fusemlp.pde import Condition, Periodic

x, y, t, a, b, seen = sp.symbols("x y t a b seen")
u, v = sp.Function("u")(x), sp.Function("v")(x)
w = sp.Function("w")(x, y)
LINE, SQUARE = {x: (0, 1)}, {x: (0, 1), y: (0, 1)}
GRID = np.linspace(0, 1, 41)
START = Condition(u - 1, {x: 0})
JUMP, KINK = (sp.Piecewise((1, x < 0.5), (k, True)) for k in (10, 2 * x))


def solve(*arguments, rounds=30, **options):
    count = itertools.count(1)
    defaults = {"tolerance": 1e-4, "time_limit": None, "seed": 0}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pde.ConvergenceWarning)
        solution = pde.solve(
            *arguments, progress=lambda _: next(count) >= rounds, **defaults | options
        )
    assert [x.category for x in caught] == [pde.ConvergenceWarning] * (not solution.converged)
    return solution


def error_of(solution, X, exact):
    found = solution.net.predict(np.reshape(X, (len(X), -1))).reshape(exact.shape)
    return np.max(np.sqrt(np.mean((found - exact) ** 2, axis=0)) / exact.std(axis=0))


def ends(expression, left, right):
    return [Condition(expression - left, {x: 0}), Condition(expression - right, {x: 1})]


def measured(values):
    return Condition(u - seen, {x: GRID, seen: values})


def test_the_estimated_error_is_near_the_true_one():
    conditions = [Condition(u, {x: 0}), Condition(sp.Eq(u.diff(x), 12), {x: 0})]
    solution = solve(sp.Eq(u.diff(x, 2), -144 * u), LINE, conditions)
    assert solution.converged and solution.error <= 1e-4
    assert 1 < solution.error / error_of(solution, GRID, np.sin(12 * GRID)) < 10


@pytest.mark.parametrize(("level", "size", "length"), [(0, 1e-9, 1e-6), (300, 1, 1e4)])
def test_units_do_not_matter(level, size, length):
    """Only the Robin condition gives the level."""
    robin = Condition(length * u.diff(x) + 2 * (u - level), {x: length})
    equation, conditions = (
        u.diff(x, 2) + 2 * size / length**2,
        [Condition(u.diff(x), {x: 0}), robin],
    )
    solution = solve(equation, {x: (0, length)}, conditions)
    assert solution.converged
    assert error_of(solution, length * GRID, level + size * (2 - GRID**2)) < 1e-4


@pytest.mark.parametrize("air", [0, 300])
def test_a_weak_robin_condition_fixes_a_level_far_above_the_spread(air):
    """A heated copper wall in still air has a Biot number of 2.5e-4."""
    cooled = Condition(400 * u.diff(x) + 10 * (u - air), {x: 0.01})
    solution = solve(
        400 * u.diff(x, 2) + 1e6, {x: (0, 0.01)}, [Condition(u.diff(x), {x: 0}), cooled]
    )
    assert solution.converged
    assert error_of(solution, GRID / 100, air + 1000 + (1 - GRID**2) / 8) < 2e-4


def test_a_system_has_its_outputs_in_the_order_of_their_names():
    equations = sp.Matrix([v.diff(x) - 1e6 * u, 1e6 * u.diff(x) + v])
    solution = solve(equations, LINE, [Condition(v, {x: 0}), START])
    assert error_of(solution, GRID, np.column_stack([np.cos(GRID), 1e6 * np.sin(GRID)])) < 1e-4


def test_periodicity_includes_the_slope():
    solution = solve(u.diff(x, 2) - u + 2 * sp.sin(x + 1), {x: (0, 2 * sp.pi)}, [Periodic(x)])
    assert solution.converged and error_of(solution, 6 * GRID, np.sin(6 * GRID + 1)) < 1e-4


def test_a_disk_with_normals_and_its_plot():
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    c, s = np.cos(np.arange(100) * np.pi / 50), np.sin(np.arange(100) * np.pi / 50)
    edge = Condition(w + a * w.diff(x) + b * w.diff(y) - 3 * x * y, {x: c, y: s, a: c, b: s})
    box, disk = {x: (-1, 1), y: (-1, 1)}, x**2 + y**2 < 1
    solution = solve(w.diff(x, 2) + w.diff(y, 2), box, [edge], inside=disk, tolerance=1e-3)
    assert solution.converged and error_of(solution, np.c_[c, s] / 2, c * s / 4) < 1e-3
    figure = solution.plot()
    drawn = figure.axes[0].collections[0].get_array()
    assert drawn.mask.mean() == pytest.approx(1 - np.pi / 4, abs=0.01)
    assert drawn.max() == pytest.approx(0.5, abs=0.01)
    plt.close(figure)


def test_a_parameter_is_an_input():
    solution = solve(w.diff(x) + y * w, SQUARE, [Condition(w - 1, {x: 0})], tolerance=1e-3)
    X = np.random.default_rng(0).random((50, 2))
    assert solution.converged and error_of(solution, X, np.exp(-X.prod(axis=1))) < 1e-3


def test_coefficients_may_have_kinks_and_special_functions():
    source = sp.Piecewise((x, x > 0.5), (0.5, True)) - sp.Abs(x - 0.5) / 2 + sp.erf(x).diff(x)
    equation = u.diff(x) - source + sp.besselj(1, x) + sp.Abs(u) - u
    exact = sp.lambdify(x, x**2 / 4 + x / 4 + sp.erf(x) + sp.besselj(0, x))
    assert error_of(solve(equation, LINE, [START]), GRID, exact(GRID)) < 1e-4


@pytest.mark.parametrize(
    "equation",
    [
        (JUMP * w.diff(x)).diff(x),
        sp.Derivative(JUMP * w.diff(x), x) + u,
        ((1 + sp.Heaviside(x - 0.5)) * w.diff(x)).diff(x),
        ((2 + abs(x - 0.5) / (x - 0.5)) * w.diff(x)).diff(x),
        (sp.Piecewise((1, w < 273), (4, True)) * w.diff(x)).diff(x),
        (sp.Piecewise((1, (x - 0.5) ** 2 + y**2 < 0.05), (1.01, True)) * w.diff(y)).diff(y),
        (sp.Piecewise((1e-3, abs(x - 0.3123) < 5e-5), (1, True)) * w.diff(x)).diff(x),
        (sp.Piecewise((a, x < 0.5), (1, True)) * w.diff(x)).diff(x),
        ((1 + sp.SingularityFunction(x, 0.5, 0)) * w.diff(x)).diff(x),
        w.diff(x, 4) - sp.SingularityFunction(x, 0.5, -1),
        (KINK * w.diff(x, 2)).diff(x, 2),
        w.diff(y) + (JUMP * w).diff(x),
        w.diff(x, 2) + (JUMP * w).diff(x),
    ],
)
def test_the_derivative_of_a_jump_is_refused(equation):
    with pytest.raises(ValueError, match="make the flux a function of its own"):
        pde.solve(equation, SQUARE, constants=dict.fromkeys(equation.atoms() & {a}, 1))


@pytest.mark.parametrize("stairs", [lambda z: sp.Mod(z, 0.3), lambda z: sp.Mod(z, 1), sp.floor])
def test_a_staircase_is_refused_only_where_its_slope_is_needed(stairs):
    for flux in (((2 + stairs(x)) * u.diff(x)).diff(x), sp.Derivative(stairs(x) * u.diff(x), x)):
        with pytest.raises(ValueError, match="the derivative of Mod, floor"):
            pde.solve(flux, LINE, ends(u, 0, 1))
    for inner in (u, a * x):
        with pytest.raises(ValueError, match="unknown function or constant inside Mod"):
            pde.solve(u.diff(x, 2) - a - stairs(inner), LINE, ends(u, 0, 1), constants={a: 1})
    assert np.isfinite(solve(u.diff(x, 2) - stairs(2 * x), LINE, ends(u, 0, 1), rounds=1).residual)


@pytest.mark.parametrize(
    "equation",
    [
        (KINK * w.diff(x)).diff(x),
        ((1 + abs(x - 0.5)) * w.diff(x)).diff(x),
        (1 + sp.Heaviside(x - 0.5)) * w.diff(x, 2),
        JUMP * w.diff(y) - w.diff(x, 2) + JUMP * w + sp.SingularityFunction(x, 0.5, 0),
        w.diff(x, 2) + abs(w) * w.diff(x) / abs(x - 0.3) ** 0.5,
        sp.Piecewise((1, x <= 0), (2, x < 1), (3, True)) * w.diff(x, 2),
        w.diff(x, 2) - sp.Heaviside(x - a) * (x - a) - JUMP * abs(a),
    ],
)
def test_kinks_and_jumps_that_lose_nothing_are_accepted(equation):
    edges, constants = [Condition(w - x, {s: [0, 1]}) for s in (x, y)], equation.atoms() & {a}
    solution = solve(equation, SQUARE, edges, constants=dict.fromkeys(constants, 0.5), rounds=1)
    assert np.isfinite(solution.residual)


def test_two_materials_are_solved_with_the_flux_as_a_function():
    equations = [v - JUMP * u.diff(x), v.diff(x)]
    solution = solve(equations, LINE, ends(u, 0, 0.55), tolerance=1e-2, rounds=10)
    found = solution.net.predict(GRID[:, None])[:, 0]
    assert abs(found - np.minimum(GRID, 0.45 + GRID / 10)).max() < 0.01


def test_a_hole_needs_a_condition_and_a_thin_notch_is_no_hole():
    c, s = np.cos(np.arange(100) * np.pi / 50), np.sin(np.arange(100) * np.pi / 50)
    outer, inner = (Condition(w - x, {x: r * c, y: r * s}) for r in (1, 0.1))
    problem, square = (w.diff(x, 2) + w.diff(y, 2), {x: (-1, 1), y: (-1, 1)}), x**2 + y**2
    ring, notched = (square < 1) & (square > 0.01), (square < 1) & (abs(y - x / 3) > x / 100)
    with pytest.raises(ValueError, match="missing on the edge of the hole"):
        pde.solve(*problem, [outer], inside=ring)
    assert solve(*problem, [outer, inner], inside=ring, tolerance=1e-2).converged
    assert np.isfinite(solve(*problem, [outer], inside=notched, rounds=1).residual)


def test_matrices_and_huge_integers_are_read_and_a_solution_can_be_pickled():
    state, rate = sp.Matrix([u, v]), sp.log(10**25) / 50
    equation = sp.Eq(state.diff(x), rate * sp.Matrix([v, -u]))
    solution = solve(equation, LINE, Condition(state - sp.Matrix([0, 1]), {x: 0}))
    solution, angles = pickle.loads(pickle.dumps(solution)), float(rate) * GRID
    assert error_of(solution, GRID, np.c_[np.sin(angles), np.cos(angles)]) < 1e-4


@pytest.mark.parametrize(("unit", "guess"), [(1e-9, 1e-8), (1e9, 0)])
def test_constants_of_any_size(unit, guess):
    conditions = [START, measured(np.exp(-2 * GRID))]
    solution = solve(unit * u.diff(x) + a * u, LINE, conditions, constants={a: guess})
    assert solution.converged and solution.constants[a] == pytest.approx(2 * unit, rel=1e-4, abs=0)


def test_noisy_data_give_the_least_squares_estimate_and_its_standard_error():
    from scipy.optimize import curve_fit

    values = np.exp(-2 * GRID) + np.random.default_rng(0).normal(0, 0.02, len(GRID))
    (best,), ((variance,),) = curve_fit(lambda x, a: np.exp(-a * x), GRID, values)
    solution = solve(u.diff(x) + a * u, LINE, [START, measured(values)], constants={a: 1})
    assert solution.converged and solution.constants[a] == pytest.approx(best, rel=1e-3)
    assert solution.standard_errors[a] == pytest.approx(variance**0.5, rel=0.05)


@pytest.mark.parametrize(
    ("equation", "conditions", "constants", "message"),
    [
        (u.diff(x, 2) + sp.pi**2 * u, ends(u, 0, 0), {}, "Zero solves"),
        (u.diff(x, 2), ends(u.diff(x), 1, 1), {}, "do not determine u"),
        (u.diff(x) + a * b * u, [START, measured(np.exp(-GRID))], {a: 1, b: 2}, "determine a, b"),
        (u.diff(x) - u, ends(u, 1, 2.7), {}, "largest residual"),
        (u.diff(x) + a * u, [START, measured(1 / (1 + 3 * GRID))], {a: 1}, "largest residual"),
    ],
    ids=["trivial", "not unique", "undetermined constants", "inconsistent", "wrong model"],
)
def test_failures_are_not_converged(equation, conditions, constants, message):
    solution = solve(equation, LINE, conditions, constants=constants, rounds=3)
    assert not solution.converged and message in solution.message


def test_a_flux_on_every_edge_leaves_the_level_open():
    edges = [Condition(w.diff(s), {s: [0, 1]}) for s in (x, y)]
    solution = solve(w.diff(x, 2) + w.diff(y, 2) - sp.cos(sp.pi * x), SQUARE, edges, rounds=4)
    assert not solution.converged and "do not determine w" in solution.message


def test_a_layer_too_thin_to_resolve_is_not_converged():
    solution = solve(1e-7 * u.diff(x, 2) + u.diff(x) - 1, LINE, ends(u, 0, 0), rounds=8)
    assert not solution.converged and solution.error > 0.1


def test_a_source_between_the_training_points_is_noticed():
    source = sp.Piecewise((1e5, abs(x - 0.37) < 2e-5), (1, True))
    solution = solve(u.diff(x) - source, LINE, [START], rounds=2, tolerance=1e-2)
    assert not solution.converged and solution.residual > 1


def test_points_gather_in_a_boundary_layer():
    solution = solve(u.diff(x, 2) / 500 + u.diff(x), LINE, ends(u, 1, 0), rounds=60)
    assert solution.converged
    assert abs(solution.net.predict(GRID[:, None] / 100) - np.exp(-5 * GRID)).max() < 1e-3


def test_a_stiff_start_is_resolved():
    solution = solve(u.diff(x) + 5000 * (u - x), LINE, [START], rounds=100)
    assert solution.converged
    assert error_of(solution, GRID, GRID - 2e-4 + 1.0002 * np.exp(-5000 * GRID)) < 1e-3


def test_slow_growth_from_nearly_zero_is_not_mistaken_for_zero():
    problem = u.diff(x) - 20 * u * (1 - u), LINE, [Condition(u - 1e-3, {x: 0})]
    early, solution = solve(*problem, rounds=15), solve(*problem, rounds=100)
    assert not early.converged and "% of the span" in early.message
    assert solution.converged
    assert error_of(solution, GRID, 1 / (1 + 999 * np.exp(-20 * GRID))) < 3e-4


def test_a_solution_that_blows_up_is_not_converged():
    assert not solve(u.diff(x) - 2 * u**2, LINE, [START], rounds=15).converged


def test_a_coefficient_that_vanishes_at_an_end_replaces_a_condition():
    """Bessel's equation has one bounded solution."""
    equation = x * u.diff(x, 2) + u.diff(x) + 4 * x * u
    solution = solve(equation, LINE, [START])
    assert solution.converged
    assert error_of(solution, GRID, sp.lambdify(x, sp.besselj(0, 2 * x))(GRID)) < 1e-4


def test_an_unknown_field_is_found_from_measurements():
    X = np.random.default_rng(0).random((100, 2))
    data = Condition(w - seen, {x: X[:, 0], y: X[:, 1], seen: np.cos(X[:, 0]) * X[:, 1]})
    solution = solve(w.diff(y) - u, SQUARE, [Condition(w, {y: 0}), data], tolerance=1e-3)
    exact = np.cos(X[:, :1]) * np.c_[np.ones(100), X[:, 1]]
    assert solution.converged and error_of(solution, X, exact) < 1e-3


def test_threads_do_not_change_the_result():
    from threadpoolctl import threadpool_limits

    found = []
    for threads in (1, 2):
        net = fm.MLP(1, [fm.Dense(16, "tanh")] * 2, fm.Gaussian(), seed=0)
        net.threads = threads
        with threadpool_limits(threads, "blas"):
            found.append(
                solve(u.diff(x) + 9 * u, LINE, [START], net=net, rounds=2, tolerance=1e-12)
            )
    np.testing.assert_equal(*(x.net.state_dict() for x in found))
    assert found[0].error == found[1].error


def test_a_given_network_is_copied_and_a_solution_can_be_continued():
    net = fm.MLP(1, [fm.Dense(8, "silu")], fm.Gaussian(), seed=0)
    before, problem = net.state_dict(), (u.diff(x) + 5 * u, LINE, [START])
    first, again = (solve(*problem, net=net, rounds=1, tolerance=1e-12) for _ in range(2))
    second = solve(*problem, net=first.net, rounds=1, tolerance=1e-12)
    np.testing.assert_equal(net.state_dict(), before)
    np.testing.assert_equal(first.net.state_dict(), again.net.state_dict())
    assert second.net.hidden == net.hidden and second.error < first.error / 2


def test_the_time_limit_stops_it(monkeypatch, capsys):
    now = itertools.count()
    monkeypatch.setattr("fusemlp.pde._solve.time.monotonic", lambda: next(now))
    with pytest.warns(pde.ConvergenceWarning, match="more time"):
        pde.solve(u.diff(x) + 50 * u, LINE, [START], time_limit=40, seed=0, progress=True)
    assert next(now) <= 40 and "residual" in capsys.readouterr().err


def test_names_are_only_text():
    s, c = sp.Symbol("1/0 #\n"), sp.Symbol("exp")
    f = sp.Function("exit(1)")(s)
    conditions = [
        Condition(f - 1, {s: 0}),
        Condition(f - sp.Symbol("_0"), {s: 1, sp.Symbol("_0"): np.e}),
    ]
    solution = solve(f.diff(s) - c * sp.exp(s), {s: (0, 1)}, conditions, constants={c: 3})
    assert solution.constants[c] == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"equations": u.diff(x, 2) - 1}, "condition is missing"),
        ({"equations": (1 + x) * u.diff(x, 2) / 1000 - u}, "condition is missing"),
        ({"equations": u.diff(x) - a}, "unknown symbol a"),
        ({"equations": u.diff(x) - sp.Symbol("x", real=True)}, "other assumptions"),
        ({"equations": u.diff(x, 5)}, "order 5"),
        ({"equations": "u(x)"}, "SymPy expression"),
        ({"equations": u.diff(x) == 1}, "sp.Eq"),
        ({"equations": u.diff(x) - sp.I}, "complex"),
        ({"equations": u.diff(x) - sp.Integral(u, x)}, "integral"),
        ({"equations": u.diff(x) - sp.log(x - 0.5)}, "not finite at"),
        ({"equations": u.diff(x) - type("exit", (sp.Function,), {})(x)}, "cannot compute"),
        ({"equations": w.diff(x)}, "must be variables of the domain"),
        ({"equations": u.diff(x) - meter}, "has units"),
        ({"equations": u.diff(x) - implemented_function("g", np.cos)(x)}, "implemented in Python"),
        ({"equations": u.diff(x) - a * sp.Heaviside(x - a), "constants": {a: 1}}, "smooth step"),
        ({"equations": u.diff(x) - JUMP.subs(x, a * x), "constants": {a: 0}}, "smooth step"),
        ({"domain": {sp.Symbol("x", real=True): (0, 1)}}, "other assumptions"),
        ({"domain": {sp.Symbol("x", positive=True): (-1, 1)}}, "assumption about its sign"),
        ({"conditions": [sp.Eq(u.subs(x, 0), 1)]}, "as pde.Condition"),
        ({"domain": {x: (1, 1)}}, "domain is empty"),
        ({"inside": x > 2}, "domain is empty"),
        ({"domain": {x: (0, sp.oo)}}, "infinity"),
        ({"conditions": [Condition(u, {x: 2})]}, "outside the domain"),
        ({"conditions": [Condition(u, {t: 0})]}, "no variable"),
        ({"conditions": [Condition(u.subs(x, 0), {})]}, "use Condition"),
        ({"conditions": [Condition(u - seen, {x: GRID, seen: GRID[1:]})]}, "one shape"),
        ({"conditions": [measured(GRID * np.nan)]}, "NaN"),
        ({"conditions": [Periodic(t)]}, "variable of the domain"),
        ({"constants": {a: 1}}, "in no equation"),
        ({"net": fm.MLP(2, [], fm.Gaussian())}, "needs 1 inputs"),
        ({"time_limit": 0}, "above 0"),
    ],
)
def test_bad_problems_are_refused(change, message):
    problem = {"equations": u.diff(x) - 1, "domain": LINE, "conditions": [START]}
    with pytest.raises((TypeError, ValueError), match=message):
        pde.solve(**problem | change)


def test_the_solvers_jacobian_has_a_row_for_each_residual_and_a_column_for_each_constant():
    net, X = fm.MLP(1, [fm.Dense(3, "tanh")], fm.Gaussian(), dtype="float64", seed=0), GRID[:, None]
    slopes = lambda values, c: (np.ones(values.shape), X)  # noqa: E731
    term = fm.Residuals(X, lambda values, c: values[:, 0, 0] + c * GRID, slopes, weight=4)
    expected = np.c_[net.parameter_jacobian(X)[:, 0], X] * (4 / len(X)) ** 0.5
    np.testing.assert_allclose(fm.LeastSquares(net, [term], constants=[1]).jacobian(), expected)
