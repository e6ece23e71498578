"""The one exception that means "the user can mend this"."""


class EarshotError(Exception):
    """A mistake in input, settings or context. The message names the cause and the mend.

    >>> from policy_state import Rules
    >>> try:
    ...     Rules(k=0)
    ... except EarshotError as error:
    ...     print(error)
    k cannot be 0: Expected `int` >= 1.
    """
