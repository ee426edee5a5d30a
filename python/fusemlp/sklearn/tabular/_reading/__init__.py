"""Reads the columns of a table, as people write them, into numbers for a network."""
