"""Pickles of format 1 look for these classes in this module."""

from ._format_1 import CategoryColumn, NumberColumn
from ._reading.features import Feature

__all__ = ["CategoryColumn", "Feature", "NumberColumn"]
