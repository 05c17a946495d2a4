"""List ahead of the workers, in a thread, so that a slow listing holds up nothing else."""

import pickle
import threading
import zlib
from collections import deque
from collections.abc import Iterator

from hta_replay.archive.tasks import Task

# Packed, a trace takes some 30 bytes. The time left is known once the listing has ended.
_AHEAD_BYTES = 96 << 20


class Feed:
    def __init__(self, tasks: Iterator[Task]) -> None:
        self.listed = 0  # items
        self.ended = False
        self._packed: deque[bytes] = deque()
        self._bytes, self._closed = 0, False
        self._error: BaseException | None = None
        self._room = threading.Condition()
        threading.Thread(target=self._fill, args=[tasks], daemon=True).start()

    def take(self) -> Task | None:
        """None if there is none yet. Raises what ended the listing."""
        with self._room:
            if not self._packed:
                if self._error:
                    raise self._error
                return None
            packed = self._packed.popleft()
            self._bytes -= len(packed)
            self._room.notify()
        task: Task = pickle.loads(zlib.decompress(packed))
        return task

    def is_spent(self) -> bool:
        return self.ended and not self._packed

    def close(self) -> None:
        with self._room:
            self._closed = True
            self._room.notify()

    def _fill(self, tasks: Iterator[Task]) -> None:
        try:
            for task in tasks:
                pickled = pickle.dumps(task)
                # What is large holds files from an archive, which are compressed already.
                packed = zlib.compress(pickled, 1 if len(pickled) < 1 << 16 else 0)
                with self._room:
                    self._room.wait_for(lambda: self._bytes < _AHEAD_BYTES or self._closed)
                    if self._closed:
                        return
                    self._packed.append(packed)
                    self._bytes += len(packed)
                    self.listed += len(task.items)
            self.ended = True
        except BaseException as error:
            self._error = error
