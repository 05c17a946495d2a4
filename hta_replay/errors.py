"""What hta-replay raises and warns with. Anything else that escapes is a bug."""


class InputError(ValueError):
    """Input that can't be used. The message names the file or option, the cause and the remedy."""


class TraceWarning(UserWarning):
    """Something in a trace was dropped, repaired or guessed."""
