"""Differential equations with known solutions, for bench/equations.py."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy as sp
from scipy.integrate import solve_ivp
from sympy import cos, exp, pi, sin

from fusemlp.pde import Condition, Periodic

Array = np.ndarray
x, y, z, t, k, seen, nx, ny = sp.symbols("x y z t k seen nx ny")


@dataclass(frozen=True)
class Case:
    """The arguments of `pde.solve`, and the solution: expressions, or a function of the points."""

    equations: list[Any]
    domain: dict[Any, Any]
    conditions: list[Any]
    exact: list[Any] | Callable[[Array], Array]
    options: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def test_points(self) -> tuple[Array, Array]:
        """Uniform random points, and the solution there."""
        variables, ranges = list(self.domain), np.array(list(self.domain.values()), float)
        X = np.random.default_rng(1).uniform(*ranges.T, (10_000, len(ranges)))
        if "inside" in self.options:
            X = X[sp.lambdify(variables, self.options["inside"])(*X.T)]
        if callable(self.exact):
            return X, self.exact(X).reshape(len(X), -1)
        return X, np.column_stack(sp.lambdify(variables, self.exact)(*X.T))


def relative_error(found: Array, exact: Array) -> float:
    """The relative L2 error of the worst function."""
    return float(max(np.linalg.norm(found - exact, axis=0) / np.linalg.norm(exact, axis=0)))


def functions(names: str, *variables: Any) -> list[Any]:
    return [sp.Function(name)(*variables) for name in names]


def laplacian(u: Any, *variables: Any) -> Any:
    return sum(u.diff(v, 2) for v in variables)


def matching(expression: Any, exact: dict[Any, Any]) -> Any:
    """The equation that gives an expression the value that it has for the exact functions."""
    return expression - expression.subs(exact).doit()


def faces(u: Any, exact: Any, domain: dict[Any, Any], *variables: Any) -> list[Condition]:
    return [Condition(u - exact, {v: end}) for v in variables or domain for end in domain[v]]


def manufactured(operator: Callable[[Any], Any], exact: Any, domain: dict[Any, Any]) -> Case:
    """Has the exact values on the faces of x, y and z, and at the start of t."""
    (u,) = functions("u", *domain)
    conditions = faces(u, exact, domain, *(v for v in (x, y, z) if v in domain))
    conditions += [Condition(u - exact, {t: domain[t][0]})] if t in domain else []
    return Case([matching(operator(u), {u: exact})], domain, conditions, [exact])


def poisson() -> Case:
    exact = sin(pi * x) * sin(pi * y)
    return manufactured(lambda u: laplacian(u, x, y), exact, {x: (-1, 1), y: (-1, 1)})


def heat_in_kelvin() -> Case:
    exact = 300 + sin(pi * x / 1e-6) * exp(-(pi**2) * 1e-4 * t / 1e-12)
    domain = {x: (0, 1e-6), t: (0, 2e-9)}
    (u,) = functions("u", x, t)
    conditions = [*faces(u, 300, domain, x), Condition(u - exact, {t: 0})]
    return Case([u.diff(t) - 1e-4 * u.diff(x, 2)], domain, conditions, [exact])


def oscillator() -> Case:
    """Ten periods."""
    (u,), rate = functions("u", t), 20 * pi
    conditions = [Condition(u - 1e-9, {t: 0}), Condition(u.diff(t) + 1e-9, {t: 0})]
    equation = u.diff(t, 2) + 2 * u.diff(t) + (rate**2 + 1) * u
    return Case([equation], {t: (0, 1)}, conditions, [1e-9 * exp(-t) * cos(rate * t)])


def advection() -> Case:
    (u,), exact = functions("u", x, t), exp(sin(x - 4 * t))
    conditions = [Condition(u - exact, {t: 0}), Periodic(x)]
    return Case([u.diff(t) + 4 * u.diff(x)], {x: (0, 2 * pi), t: (0, 1)}, conditions, [exact])


def wave() -> Case:
    (u,), domain = functions("u", x, t), {x: (0, 1), t: (0, 1)}
    exact = sin(pi * x) * cos(pi * t) + sin(3 * pi * x) * cos(3 * pi * t) / 2
    conditions = [Condition(u - exact, {t: 0}), Condition(u.diff(t), {t: 0})]
    return Case([u.diff(t, 2) - u.diff(x, 2)], domain, conditions + faces(u, 0, domain, x), [exact])


def robin_disk() -> Case:
    (u,), exact = functions("u", x, y), exp(x * y) * cos(2 * x + y)
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    edge = {x: np.cos(angles), y: np.sin(angles), nx: np.cos(angles), ny: np.sin(angles)}
    robin = Condition(matching(u + nx * u.diff(x) + ny * u.diff(y), {u: exact}), edge)
    equation, domain = matching(laplacian(u, x, y), {u: exact}), {x: (-1, 1), y: (-1, 1)}
    return Case([equation], domain, [robin], [exact], {"inside": x**2 + y**2 < 1})


def poisson_cube() -> Case:
    exact, domain = sin(2 * x + y) * exp(y * z), {x: (0, 1), y: (0, 1), z: (0, 1)}
    return manufactured(lambda u: laplacian(u, x, y, z), exact, domain)


def predators() -> Case:
    """Lotka and Volterra's equations, over three cycles."""
    u, v = functions("uv", t)
    rates = [1.5 * u - u * v, u * v - 3 * v]
    slope = sp.lambdify([t, [u, v]], rates)
    path = solve_ivp(slope, (0, 10), [1, 1], "DOP853", dense_output=True, rtol=1e-13, atol=1e-13)
    equations = [f.diff(t) - rate for f, rate in zip((u, v), rates, strict=True)]
    conditions = [Condition(f - 1, {t: 0}) for f in (u, v)]
    return Case(equations, {t: (0, 10)}, conditions, lambda X: path.sol(X[:, 0]).T)


def fisher() -> Case:
    exact = (1 + exp(x - 5 * t)) ** -2
    operator = lambda u: u.diff(t) - u.diff(x, 2) - 6 * u * (1 - u)  # noqa: E731
    return manufactured(operator, exact, {x: (-5, 8), t: (0, 1)})


def cantilever() -> Case:
    """A steel beam under a load that falls off along it."""
    (w,), length, stiffness = functions("w", x), 2, 2.1e11 * 8e-6
    load = 5e3 * cos(pi * x / (2 * length)) / stiffness
    exact = load
    for end in (length, length, 0, 0):
        exact = (primitive := sp.integrate(exact, x)) - primitive.subs(x, end)
    conditions = [Condition(w.diff(x, n), {x: 0 if n < 2 else length}) for n in range(4)]
    return Case([stiffness * (w.diff(x, 4) - load)], {x: (0, length)}, conditions, [exact])


def airy() -> Case:
    return manufactured(lambda u: u.diff(x, 2) - x * u, sp.airyai(x), {x: (-10, 2)})


def kepler() -> Case:
    """One orbit with an eccentricity of 0.3."""
    u, v = functions("uv", t)

    def orbit(X: Array) -> Array:
        anomaly = X[:, 0]
        for _ in range(40):
            anomaly = X[:, 0] + 0.3 * np.sin(anomaly)
        return np.column_stack([np.cos(anomaly) - 0.3, 0.91**0.5 * np.sin(anomaly)])

    equations = [f.diff(t, 2) + f / (u**2 + v**2) ** 1.5 for f in (u, v)]
    start = [u - 0.7, v, u.diff(t), v.diff(t) - (1.3 / 0.7) ** 0.5]
    return Case(equations, {t: (0, 2 * pi)}, [Condition(f, {t: 0}) for f in start], orbit)


def liouville() -> Case:
    exact, domain = sp.log(8 / (1 + x**2 + y**2) ** 2), {x: (0, 1), y: (0, 1)}
    return manufactured(lambda u: laplacian(u, x, y) + exp(u), exact, domain)


def minimal_surface() -> Case:
    """Scherk's surface."""

    def operator(u: Any) -> Any:
        p, q = u.diff(x), u.diff(y)
        return (1 + q**2) * p.diff(x) - 2 * p * q * p.diff(y) + (1 + p**2) * q.diff(y)

    return manufactured(operator, sp.log(cos(x) / cos(y)), {x: (-1, 1), y: (-1, 1)})


def varying_conductivity() -> Case:
    def operator(u: Any) -> Any:
        return sum(((2 + sin(3 * x * y)) * u.diff(v)).diff(v) for v in (x, y))

    return manufactured(operator, exp(-x) * sin(3 * y + x**2), {x: (0, 2), y: (0, 1)})


def annulus() -> Case:
    """The potential in a coaxial cable, in a field across it."""
    (u,), square = functions("u", x, y), (x**2 + y**2) / 1e-6
    exact = 50 * sp.log(square) + 2e4 * x * (1 - 1 / square)
    angles = np.linspace(0, 2 * np.pi, 150, endpoint=False)
    edges = [{x: r * np.cos(angles), y: r * np.sin(angles)} for r in (1e-3, 2e-3)]
    conditions, inside = [Condition(u - exact, at) for at in edges], (square > 1) & (square < 4)
    domain = {x: (-2e-3, 2e-3), y: (-2e-3, 2e-3)}
    return Case([laplacian(u, x, y)], domain, conditions, [exact], {"inside": inside})


def plate() -> Case:
    """A simply supported plate."""
    (w,), domain = functions("w", x, y), {x: (0, 2), y: (0, 1)}
    exact = 1e-4 * sin(pi * x / 2) * sin(pi * y)
    conditions = faces(w, 0, domain)
    conditions += [c for v in (x, y) for c in faces(w.diff(v, 2), 0, domain, v)]
    equation = matching(laplacian(laplacian(w, x, y), x, y), {w: exact})
    return Case([equation], domain, conditions, [exact])


def schrodinger() -> Case:
    """A soliton of the nonlinear equation, as real and imaginary parts."""
    (u, v), domain = functions("uv", x, t), {x: (-4, 4), t: (0, 1)}
    exact = [f(x) / sp.cosh(x - t) for f in (cos, sin)]
    equations = [
        sign * f.diff(t) + g.diff(x, 2) / 2 + (u**2 + v**2) * g
        for sign, f, g in ((1, u, v), (-1, v, u))
    ]
    conditions = []
    for f, known in zip((u, v), exact, strict=True):
        conditions += [Condition(f - known, {t: 0}), *faces(f, known, domain, x)]
    return Case(equations, domain, conditions, exact)


def any_diffusivity() -> Case:
    """The diffusivity is a third input."""
    domain = {x: (0, 1), t: (0, 1), k: (0.05, 0.3)}
    exact = sin(pi * x) * exp(-(pi**2) * k * t)
    return manufactured(lambda u: u.diff(t) - k * u.diff(x, 2), exact, domain)


def klein_gordon() -> Case:
    (u,), domain = functions("u", x, t), {x: (-1, 1), t: (0, 3)}
    exact = sin(pi * x) * cos(2 * t) + cos(pi * x) * sin(t) / 2
    start = [Condition(matching(f, {u: exact}), {t: 0}) for f in (u, u.diff(t))]
    equation = matching(u.diff(t, 2) - u.diff(x, 2) + u**3, {u: exact})
    return Case([equation], domain, [*start, Periodic(x)], [exact])


def burgers() -> Case:
    (u,), domain, viscosity = functions("u", x, t), {x: (-1, 1), t: (0, 1)}, 0.01 / np.pi

    def cole_hopf(X: Array) -> Array:
        nodes, weights = np.polynomial.hermite.hermgauss(200)
        angles = np.pi * (X[:, :1] - np.sqrt(4 * viscosity * X[:, 1:]) * nodes)
        kernel = weights * np.exp(-np.cos(angles) / (2 * np.pi * viscosity))
        return -(np.sin(angles) * kernel).sum(axis=1) / kernel.sum(axis=1)

    equation = u.diff(t) + u * u.diff(x) - viscosity * u.diff(x, 2)
    conditions = [Condition(u + sin(pi * x), {t: 0}), *faces(u, 0, domain, x)]
    return Case([equation], domain, conditions, cole_hopf)


def allen_cahn_reference(X: Array, degree: int = 512) -> Array:
    """Chebyshev collocation in x, and a Radau method in t."""
    nodes = np.cos(np.pi * np.arange(degree + 1) / degree)
    weights = (-1.0) ** np.arange(degree + 1) * np.r_[0.5, np.ones(degree - 1), 0.5]
    first = weights / weights[:, None] / (nodes[:, None] - nodes + np.eye(degree + 1))
    first -= np.diag(first.sum(axis=1))
    diffusion, is_inner = 1e-3 * first @ first, abs(nodes) < 1
    path = solve_ivp(
        lambda _, u: is_inner * (diffusion @ u + 5 * (u - u**3)),
        (0, 1),
        nodes**2 * np.cos(np.pi * nodes),
        "Radau",
        jac=lambda _, u: is_inner[:, None] * (diffusion + np.diag(5 - 15 * u**2)),
        dense_output=True,
        rtol=1e-9,
        atol=1e-10,
    )
    shares = weights / (X[:, :1] - nodes)
    return (shares * path.sol(X[:, 1]).T).sum(axis=1) / shares.sum(axis=1)


def allen_cahn() -> Case:
    (u,), domain = functions("u", x, t), {x: (-1, 1), t: (0, 1)}
    equation = u.diff(t) - 1e-3 * u.diff(x, 2) - 5 * (u - u**3)
    conditions = [Condition(u - x**2 * cos(pi * x), {t: 0}), *faces(u, -1, domain, x)]
    return Case([equation], domain, conditions, allen_cahn_reference)


def helmholtz() -> Case:
    exact, domain = sin(4 * pi * x) * sin(4 * pi * y), {x: (0, 1), y: (0, 1)}
    return manufactured(lambda u: laplacian(u, x, y) + (4 * pi) ** 2 * u, exact, domain)


def kovasznay() -> Case:
    """At a Reynolds number of 20."""
    (p, u, v), domain = functions("puv", x, y), {x: (-0.5, 1), y: (-0.5, 1.5)}
    rate = 10 - (100 + 4 * np.pi**2) ** 0.5
    exact = [
        (1 - exp(2 * rate * x)) / 2,
        1 - exp(rate * x) * cos(2 * pi * y),
        rate / (2 * pi) * exp(rate * x) * sin(2 * pi * y),
    ]
    equations = [
        u * f.diff(x) + v * f.diff(y) + p.diff(along) - laplacian(f, x, y) / 20
        for f, along in ((u, x), (v, y))
    ]
    conditions = [*faces(u, exact[1], domain), *faces(v, exact[2], domain)]
    conditions.append(Condition(p - exact[0], {x: 1}))
    return Case([*equations, u.diff(x) + v.diff(y)], domain, conditions, exact)


def korteweg_de_vries() -> Case:
    """One soliton overtakes another."""
    (u,), domain = functions("u", x, t), {x: (-8, 8), t: (-1, 1)}
    fast, slow = exp(2 * x - 8 * t), exp(x - t)
    exact = 2 * sp.log(1 + 3 * fast + 3 * slow + fast * slow).diff(x, 2)
    conditions = [Condition(u - exact, {t: -1}), *faces(u, exact, domain, x)]
    conditions.append(Condition(u.diff(x) - exact.diff(x), {x: 8}))
    return Case([u.diff(t) + 6 * u * u.diff(x) + u.diff(x, 3)], domain, conditions, [exact])


def noisy_diffusion() -> Case:
    """The diffusivity, which is 1, comes from ten measurements at t = 1 with 1% of noise."""
    (u,), domain, exact = functions("u", x, t), {x: (-1, 1), t: (0, 1)}, sin(pi * x) * exp(-t)
    places = np.linspace(-1, 1, 10)
    values = np.sin(np.pi * places) / np.e
    values += np.random.default_rng(0).normal(0, 0.01 * values.std(), 10)
    conditions = [Condition(u - exact, {t: 0}), *faces(u, 0, domain, x)]
    conditions.append(Condition(u - seen, {x: places, t: 1, seen: values}))
    equation = u.diff(t) - k * u.diff(x, 2) + (1 - pi**2) * exact
    return Case([equation], domain, conditions, [exact], {"constants": {k: 2}})


# The solver's settings were chosen on TUNED and HARD, and never on UNTUNED.
TUNED = {
    "Poisson": poisson,
    "Heat, in kelvin and metres": heat_in_kelvin,
    "Oscillator, ten periods": oscillator,
    "Advection, periodic": advection,
    "Wave": wave,
    "Disk with a Robin condition": robin_disk,
    "Poisson in a cube": poisson_cube,
    "Lotka-Volterra": predators,
}
UNTUNED = {
    "Fisher's wave": fisher,
    "Cantilever, fourth order": cantilever,
    "Airy": airy,
    "Kepler orbit": kepler,
    "Liouville": liouville,
    "Minimal surface": minimal_surface,
    "Varying conductivity": varying_conductivity,
    "Laplace in an annulus": annulus,
    "Plate, biharmonic": plate,
    "Nonlinear Schrödinger": schrodinger,
    "Heat, for any diffusivity": any_diffusivity,
    "Klein-Gordon, periodic": klein_gordon,
}
HARD = {
    "Burgers": burgers,
    "Allen-Cahn": allen_cahn,
    "Helmholtz": helmholtz,
    "Kovasznay flow": kovasznay,
    "Korteweg-de Vries": korteweg_de_vries,
    "Noisy inverse diffusion": noisy_diffusion,
}
