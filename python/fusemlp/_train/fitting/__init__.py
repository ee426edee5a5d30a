"""One call of `MLP.fit`: `setup` reads and divides the data, and `loop` runs the epochs."""

# ruff: noqa: F401
# mypy: implicit-reexport

from .chunks import check_codes, labels_of, remember_labels
from .options import Options
from .ranks import Ranks
from .setup import fit
