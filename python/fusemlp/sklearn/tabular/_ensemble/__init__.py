"""Searches for an ensemble of networks, and measures it on held-out rows.

Start with `training.py`, which runs the steps of a fit in order.
"""
