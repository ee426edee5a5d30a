"""Trains the networks of a fit in parallel. No result depends on when or where a job runs."""
