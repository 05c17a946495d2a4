"""`hta-replay placement`."""


def placement() -> None:
    raise NotImplementedError
