"""`hta-replay save`."""


def save() -> None:
    raise NotImplementedError
