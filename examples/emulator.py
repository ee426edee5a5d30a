"""A network emulates a simulator in its raw units, and its Jacobian then inverts it.

The simulator gives the voltage of a ringing circuit at 100 times, from its resistance, inductance
and starting voltage. Gauss-Newton steps recover those three from a noisy measurement.
"""

import time

import matplotlib.pyplot as plt
import numpy as np

import fusemlp as fm
import pictures

LOW, HIGH = np.array([10, 0.008, 5]), np.array([60, 0.012, 12])
CAPACITANCE, TIMES = 1e-6, np.linspace(0, 1e-3, 100)
NOISE = 0.05  # of the measurement, in volts


def simulate(circuits: np.ndarray) -> np.ndarray:
    """(rows, 3) -> (rows, 100)."""
    resistance, inductance, voltage = circuits.T[..., None]
    damping = resistance / (2 * inductance)
    frequency = np.sqrt(1 / (inductance * CAPACITANCE) - damping**2)
    wave = np.cos(frequency * TIMES) + damping / frequency * np.sin(frequency * TIMES)
    return voltage * np.exp(-damping * TIMES) * wave


def invert(net: fm.MLP, measured: np.ndarray) -> np.ndarray:
    """The circuit that best explains each row."""
    guess = np.tile((LOW + HIGH) / 2, (len(measured), 1))
    for _ in range(10):
        # The Jacobian is (rows, 100, 3), in volts for each ohm, henry and volt.
        step = np.linalg.pinv(net.jacobian(guess)) @ (measured - net.predict(guess))[..., None]
        guess = np.clip(guess + step[..., 0], LOW, HIGH)
    return guess


def main() -> None:
    args, rng = pictures.arguments(__doc__, "emulator.png"), np.random.default_rng(0)
    X, X_test = (rng.uniform(LOW, HIGH, (rows, 3)) for rows in (4096, 500))
    y, y_test = simulate(X), simulate(X_test)
    figure, (curves, fit, found) = plt.subplots(1, 3, figsize=(11, 3.6))

    for optimizer in (fm.Adam(fm.Cosine(0.01)), fm.SOAP(fm.Cosine(0.04, warmup=0.02))):
        net = fm.MLP(3, [fm.Dense(64, "silu"), fm.Dense(64, "silu")], fm.Gaussian(100), seed=0)
        name, start = type(optimizer).__name__, time.perf_counter()
        settings = {"validation": (X_test, y_test), "metrics": ["rmse"]}
        history = net.fit(X, y, epochs=30 if args.quick else 200, optimizer=optimizer, **settings)
        seconds, errors = time.perf_counter() - start, history.validation_metrics["rmse"]
        print(f"{name}: an error of {1e3 * errors[-1]:.2f} mV after {seconds:.1f} s")
        curves.semilogy(history.seconds, errors, label=name)
    curves.set(title="Emulating the circuit", xlabel="seconds", ylabel="test RMSE (volt)")
    curves.legend()

    measured = y_test + rng.normal(0, NOISE, y_test.shape)
    circuits = invert(net, measured)
    misses = 100 * abs(circuits / X_test - 1)
    print("median error of the recovered values:", *(f"{x:.2f}%" for x in np.median(misses, 0)))
    fit.plot(1e3 * TIMES, measured[0], ".", color=pictures.GREY, label="measured")
    fit.plot(1e3 * TIMES, net.predict(circuits[:1])[0], label="the recovered circuit")
    fit.set(title="Inverting one measurement", xlabel="milliseconds", ylabel="volt")
    fit.legend()
    found.plot(X_test[:, 0], circuits[:, 0], ".", markersize=3)
    found.set(title="500 measurements", xlabel="true ohms", ylabel="recovered ohms")
    pictures.save(figure, args.out)


if __name__ == "__main__":
    main()
