"""The kinds of network that race on a table, and how each is trained."""
