"""A model as one C file and its header."""

from .files import export_c

__all__ = ["export_c"]
