"""Searches for an ensemble of networks, and measures it on held-out rows."""
