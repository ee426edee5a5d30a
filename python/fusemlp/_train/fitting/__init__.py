"""One call of `MLP.fit`: `setup` reads and divides the data, and `loop` runs the epochs."""

from .chunks import check_codes
from .options import Options
from .ranks import Ranks
from .setup import fit

__all__ = ["Options", "Ranks", "check_codes", "fit"]
