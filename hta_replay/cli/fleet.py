"""`hta-replay fleet`."""


def fleet() -> None:
    raise NotImplementedError
