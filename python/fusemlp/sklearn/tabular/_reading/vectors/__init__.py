"""Columns whose cells are vectors, and sparse matrices that are read as one."""
