"""The exceptions that are fusemlp's own."""


class DivergenceError(FloatingPointError):
    """Training made the loss or a weight NaN or infinite."""


class ModelFileError(ValueError):
    """A file is not a whole, unaltered model that this version can open."""
