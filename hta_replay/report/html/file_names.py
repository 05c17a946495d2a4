"""A page is made to be passed on, so it names files without the folders around them."""

import os
from collections.abc import Iterable
from pathlib import Path


class FileNames:
    def __init__(self, files: Iterable[str]) -> None:
        # The query of a signed URL is as good as a password.
        plain = {file: file.partition("?")[0] if "://" in file else file for file in files}
        parts = {file: name.replace(os.sep, "/").split("/") for file, name in plain.items()}
        folder = os.path.commonprefix([each[:-1] for each in parts.values()])  # noqa: RUF071
        self._short = {file: "/".join(each[len(folder) :]) for file, each in parts.items()}
        if len(self._short) == 1:
            (self.title,) = self._short.values()
        else:
            self.title = Path("/".join(folder)).absolute().name or "Traces"

    def shortened(self, text: str) -> str:
        for file in sorted((file for file in self._short if file in text), key=len, reverse=True):
            text = text.replace(file, self._short[file])
        return text

    def __getitem__(self, file: str) -> str:
        return self._short[file]
