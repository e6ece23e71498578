"""The one exception that means "the user can mend this"."""


class EarshotError(Exception):
    """A mistake in input, settings or context. The message names the cause and the mend."""
