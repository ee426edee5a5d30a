"""Races the build with OpenMP against builds on plain threads, as macOS and Windows have.

python bench/builds.py --data FOLDER

It compiles this checkout three times, and needs clang++-16 and libc++.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from race import measure
from report import ROOT, publish
from timing import CORES, own_process
from workloads import SEVEN

PLAIN = "CMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON"
BUILDS = {
    "GCC with OpenMP": [],
    "GCC on plain threads": [PLAIN],
    "Clang on plain threads": [
        PLAIN,
        "CMAKE_CXX_COMPILER=clang++-16",
        "CMAKE_CXX_FLAGS=-stdlib=libc++",
    ],
}
ROUNDS = 5


def install(name: str) -> str:
    folder = ROOT / "build" / name.replace(" ", "-")
    settings = [f"-Cbuild-dir={folder}", *(f"-Ccmake.define.{x}" for x in BUILDS[name])]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
    subprocess.run([*pip, "--target", folder / "site", *settings, ROOT], check=True)
    return os.fspath(folder / "site")


def has_openmp() -> bool:
    from fusemlp._engine.loader import native

    return native.has_openmp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    folder, calls = parser.parse_args().data, {}
    with contextlib.ExitStack() as stack:
        for name in BUILDS:
            # A new process starts with this one's path.
            with mock.patch("sys.path", [install(name), *sys.path]):
                calls[name] = stack.enter_context(own_process(CORES))
            assert calls[name](has_openmp) == (PLAIN not in BUILDS[name])
        rows = [
            {"workload": job.name, "contender": name}
            | {"seconds": call(measure, "fusemlp", job, folder)[0]}
            for job in SEVEN
            for _ in range(ROUNDS)
            for name, call in calls.items()
        ]
    publish("builds", rows)


if __name__ == "__main__":
    main()
