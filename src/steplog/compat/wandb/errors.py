"""The exceptions that scripts catch by W&B's names."""


class WandbError(Exception):
    """A mistake in the use of the drop-in."""


Error = UsageError = CommError = WandbError
