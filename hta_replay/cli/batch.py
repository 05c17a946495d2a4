"""`hta-replay batch`."""


def batch() -> None:
    raise NotImplementedError
