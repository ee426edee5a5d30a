"""Estimators that take a table as it comes."""

from ..._checks import optional_module

optional_module("narwhals", "tabular")
optional_module("pandas", "tabular")
