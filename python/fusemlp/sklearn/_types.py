"""The type aliases that the estimators share."""

import os
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Label: TypeAlias = Any  # A column's label may be any hashable value.
Path: TypeAlias = str | os.PathLike[str]
