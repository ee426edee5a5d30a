"""The progress bar."""

from __future__ import annotations

import sys
import time
from typing import Any

# By default a fit that ends sooner than this shows nothing, and never imports tqdm.
_DELAY_SECONDS = 1.0


def _is_interactive() -> bool:
    """Returns whether stderr goes to a terminal or a notebook."""
    try:
        return type(sys.stderr).__module__.startswith("ipykernel") or sys.stderr.isatty()
    except (AttributeError, ValueError):  # A daemon's stderr may be None or closed.
        return False


class Progress:
    """A progress bar. If `wanted` is None, it appears after a delay in interactive sessions."""

    def __init__(self, wanted: bool | None, total: float, unit: str = "epoch") -> None:
        self._wanted = wanted
        self.total = total
        self._unit = unit
        self._start = time.monotonic()
        self._bar: Any = None

    def show(self, done: float, **latest: float) -> None:
        if self._wanted is None and time.monotonic() - self._start > _DELAY_SECONDS:
            self._wanted = _is_interactive()
        if not self._wanted:
            return
        if self._bar is None:
            from tqdm.auto import tqdm

            counts = "{n:.1f}/{total:.0f} {unit}s [{elapsed}<{remaining}{postfix}]"
            self._bar = tqdm(
                total=self.total,
                initial=done,
                unit=self._unit,
                bar_format="{l_bar}{bar}| " + counts,
                miniters=0,
            )
        if latest:
            self._bar.set_postfix(latest, refresh=False)
        self._bar.update(min(done, self.total) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
