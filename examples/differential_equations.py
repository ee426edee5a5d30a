"""Solves Burgers' equation, and then finds a plate's heat loss from noisy temperatures.

The plate is a steel disk, 10 cm across, with a heater off its centre. Its rim is held at 300 K.
"""

import matplotlib.pyplot as plt
import numpy as np
import sympy as sp

import pictures
from fusemlp import pde

x, y, t, loss, seen = sp.symbols("x y t loss seen")
RADIUS, CONDUCTIVITY, NOISE = 0.05, 15, 0.05  # in metres, W / (m K) and kelvin
TRUE_LOSS = 2e4  # in W / (m^3 K)


def burgers(viscosity: float, **options: object) -> pde.Solution:
    u = sp.Function("u")(x, t)
    return pde.solve(
        u.diff(t) + u * u.diff(x) - viscosity * u.diff(x, 2),
        {t: (0, 1), x: (-1, 1)},
        [pde.Condition(u + sp.sin(sp.pi * x), at={t: 0}), pde.Condition(u, at={x: [-1, 1]})],
        **options,
    )


def plate(factor: object, measurements: dict | None = None, **options: object) -> pde.Solution:
    T, angles = sp.Function("T")(x, y), np.linspace(0, 2 * np.pi, 150, endpoint=False)
    heater = 1e6 * sp.exp(-((x - 0.015) ** 2 + y**2) / 0.02**2)
    rim = pde.Condition(T - 300, at={x: RADIUS * np.cos(angles), y: RADIUS * np.sin(angles)})
    return pde.solve(
        sp.Eq(CONDUCTIVITY * (T.diff(x, 2) + T.diff(y, 2)) + heater, factor * (T - 300)),
        {x: (-RADIUS, RADIUS), y: (-RADIUS, RADIUS)},
        [rim, pde.Condition(T - seen, at=measurements)] if measurements else [rim],
        inside=x**2 + y**2 < RADIUS**2,
        **options,
    )


def main() -> None:
    args, rng = pictures.arguments(__doc__, "differential_equations.png"), np.random.default_rng(0)
    options = {"tolerance": 3e-3 if args.quick else 1e-4, "time_limit": None, "seed": 0}

    wave = burgers(0.1 if args.quick else 0.01 / np.pi, **options)
    print(f"Burgers, estimated error in millionths: {1e6 * wave.error:.1f}")
    pictures.save(wave.plot(), args.out)

    sensors = rng.uniform(-0.7 * RADIUS, 0.7 * RADIUS, (40, 2))
    readings = plate(TRUE_LOSS, **options).net.predict(sensors) + rng.normal(0, NOISE, 40)
    measurements = {x: sensors[:, 0], y: sensors[:, 1], seen: readings}
    found = plate(loss, measurements, constants={loss: 1000}, **options)
    print(f"heat loss: {found.constants[loss]:.0f} ± {found.standard_errors[loss]:.0f}")
    figure = found.plot()
    figure.axes[0].plot(*sensors.T, ".", color="white")
    pictures.save(figure, args.out.with_stem(f"{args.out.stem}_inverse"))
    plt.close("all")


if __name__ == "__main__":
    main()
