"""Ensembles of small Bayesian networks, for the runs of a simulator or an experiment."""
