"""DeepXDE on the hard problems, with the settings of the examples in its repository.

Those are Burgers, Allen_Cahn, Helmholtz_Dirichlet_2d, Kovasznay_flow and diffusion_1d_inverse. It
has none for Korteweg-de Vries, which gets the settings of Burgers. Its inverse example has exact
measurements, and here gets the noisy ones.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from equations_problems import HARD, Array, Case, relative_error, seen, x


class Settings(NamedTuple):
    hidden: list[int]
    points: tuple[int, ...]  # inside, on the boundary and at the start
    adam_steps: int
    ends_with_lbfgs: bool = True
    activation: str = "tanh"
    initializer: str = "Glorot normal"
    is_own_example: bool = True


SETTINGS = {
    "Burgers": Settings([20] * 3, (2540, 80, 160), 15_000),
    "Allen-Cahn": Settings([20] * 3, (8000, 400, 800), 40_000),
    "Helmholtz": Settings([150] * 3, (400, 80), 5000, False, "sin", "Glorot uniform"),
    "Kovasznay flow": Settings([50] * 4, (2601, 400), 30_000),
    "Korteweg-de Vries": Settings([20] * 3, (2540, 80, 160), 15_000, is_own_example=False),
    "Noisy inverse diffusion": Settings(
        [32] * 3, (40, 20, 10), 50_000, False, "tanh", "Glorot uniform"
    ),
}


def _model(dde: Any, name: str, case: Case) -> tuple[Any, list[Any]]:
    """Returns DeepXDE's model of a problem, and its unknown constants."""
    maths, settings, variables = dde.backend, SETTINGS[name], list(case.domain)
    low, high = np.array(list(case.domain.values()), float).T
    if is_steady := len(settings.points) == 2:
        geometry = dde.geometry.Rectangle(low, high)
    else:
        span = dde.geometry.TimeDomain(low[1], high[1])
        geometry = dde.geometry.GeometryXTime(dde.geometry.Interval(low[0], high[0]), span)

    def values(expression: Any) -> Callable[[Array], Array]:
        function = sp.lambdify(variables, expression)
        return lambda X: function(*X.T.astype(float)[..., None]) + 0 * X[:, :1]

    def on_edge(expression: Any, output: int = 0, where: Any = lambda _, is_on: is_on) -> Any:
        return dde.icbc.DirichletBC(geometry, values(expression), where, component=output)

    def at_start(expression: Any) -> Any:
        return dde.icbc.IC(geometry, values(expression), lambda _, is_on: is_on)

    def on_right(point: Array, is_on: bool) -> bool:
        return is_on and np.isclose(point[0], high[0])

    def slope(u: Any, X: Any, by: int, output: int = 0) -> Any:
        return dde.grad.jacobian(u, X, i=output, j=by)

    def bend(u: Any, X: Any, by: int, output: int = 0) -> Any:
        return dde.grad.hessian(u, X, component=output, i=by, j=by)

    def burgers(X: Any, u: Any) -> Any:
        return slope(u, X, 1) + u * slope(u, X, 0) - 0.01 / np.pi * bend(u, X, 0)

    def allen_cahn(X: Any, u: Any) -> Any:
        return slope(u, X, 1) - 1e-3 * bend(u, X, 0) - 5 * (u - u**3)

    def helmholtz(X: Any, u: Any) -> Any:
        source = maths.sin(4 * np.pi * X[:, :1]) * maths.sin(4 * np.pi * X[:, 1:])
        return bend(u, X, 0) + bend(u, X, 1) + (4 * np.pi) ** 2 * (u + source)

    def kovasznay(X: Any, f: Any) -> Any:
        momenta = [
            f[:, 1:2] * slope(f, X, 0, i)
            + f[:, 2:] * slope(f, X, 1, i)
            + slope(f, X, i - 1)
            - (bend(f, X, 0, i) + bend(f, X, 1, i)) / 20
            for i in (1, 2)
        ]
        return [*momenta, slope(f, X, 0, 1) + slope(f, X, 1, 2)]

    def korteweg_de_vries(X: Any, u: Any) -> Any:
        return slope(u, X, 1) + 6 * u * slope(u, X, 0) + slope(bend(u, X, 0), X, 0)

    def diffusion(X: Any, u: Any) -> Any:
        source = (1 - np.pi**2) * maths.sin(np.pi * X[:, :1]) * maths.exp(-X[:, 1:])
        return slope(u, X, 1) - constants[0] * bend(u, X, 0) + source

    # Two of the examples build their conditions into the network's output.
    def with_start_and_ends(X: Any, u: Any) -> Any:
        return X[:, :1] ** 2 * maths.cos(np.pi * X[:, :1]) + X[:, 1:] * (1 - X[:, :1] ** 2) * u

    def with_zero_edges(X: Any, u: Any) -> Any:
        return X[:, :1] * (1 - X[:, :1]) * X[:, 1:] * (1 - X[:, 1:]) * u

    exact: Any = case.exact
    conditions, constants, anchors, transform, outputs = [], [], None, None, 1
    if name == "Burgers":
        equation, conditions = burgers, [on_edge(0), at_start(-sp.sin(sp.pi * x))]
    elif name == "Allen-Cahn":
        equation, transform = allen_cahn, with_start_and_ends
    elif name == "Helmholtz":
        equation, transform = helmholtz, with_zero_edges
    elif name == "Kovasznay flow":
        equation, outputs = kovasznay, 3
        conditions = [on_edge(exact[0], 0, on_right), on_edge(exact[1], 1), on_edge(exact[2], 2)]
    elif name == "Korteweg-de Vries":
        equation, conditions = korteweg_de_vries, [on_edge(exact[0]), at_start(exact[0])]
        conditions.append(dde.icbc.NeumannBC(geometry, values(exact[0].diff(x)), on_right))
    else:
        equation, constants, at = diffusion, [dde.Variable(2.0)], case.conditions[-1].at
        anchors = np.column_stack([at[x], np.ones(len(at[x]))])
        measured = dde.icbc.PointSetBC(anchors, at[seen][:, None])
        conditions = [on_edge(0), at_start(exact[0]), measured]
    kind = dde.data.PDE if is_steady else dde.data.TimePDE
    data = kind(geometry, equation, conditions, *settings.points, anchors=anchors)
    net = dde.nn.FNN([2, *settings.hidden, outputs], settings.activation, settings.initializer)
    if transform:
        net.apply_output_transform(transform)
    return dde.Model(data, net), constants


def _watch_lbfgs(model: Any, after_step: Callable[[Callable[[], None]], None]) -> None:
    """Makes L-BFGS call a function after each step, with one that gives the model that step.

    On TensorFlow, it calls no callbacks, and the model has its old weights until the end.
    """
    lbfgs = model.train_step

    def step_callback(weights: Array) -> None:
        parts = [weights[x] for x in lbfgs._packing_slices]
        given = dict(zip(lbfgs._update_placeholders, parts, strict=True))
        after_step(lambda: model.sess.run(lbfgs._var_updates, given))

    lbfgs.minimize = functools.partial(lbfgs.minimize, step_callback=step_callback)


def errors_over_time(
    name: str, test_points: tuple[Array, Array], cap: float
) -> tuple[list[tuple[float, float]], bool]:
    """Returns (seconds, error) pairs, and whether the run was cut short. It needs a new process.

    The seconds leave out imports, the sampling of points, and the measuring of errors.
    """
    # This is the backend that DeepXDE picks first. Its steps are faster than those on PyTorch.
    os.environ |= {"DDE_BACKEND": "tensorflow.compat.v1", "TF_CPP_MIN_LOG_LEVEL": "3"}
    import deepxde as dde

    dde.config.set_random_seed(0)
    settings, trace = SETTINGS[name], []
    (X, exact), (model, constants) = test_points, _model(dde, name, HARD[name]())
    start = time.perf_counter()

    def measure(prepare: Callable[[], None] = lambda: None) -> None:
        nonlocal start
        now = time.perf_counter()
        prepare()
        trace.append((now - start, relative_error(model.predict(X), exact)))
        start += time.perf_counter() - now

    def after_step(prepare: Callable[[], None] = lambda: None) -> None:
        seconds = time.perf_counter() - start
        if not trace or seconds > min(1.02 * trace[-1][0] + 0.05, cap):
            measure(prepare)
        if seconds > cap:
            raise TimeoutError

    recorder = dde.callbacks.Callback()
    recorder.on_epoch_end = after_step
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            model.compile("adam", lr=1e-3, external_trainable_variables=constants or None)
            model.train(iterations=settings.adam_steps, callbacks=[recorder])
            measure()
            if settings.ends_with_lbfgs:
                model.compile("L-BFGS")
                _watch_lbfgs(model, after_step)
                model.train()
                measure()
    except TimeoutError:
        return trace, True
    return trace, False
