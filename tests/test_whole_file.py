import os
import stat

import pytest

from hta_replay.errors import InputError
from hta_replay.whole_file import whole_file


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_older_file_and_nothing_else(tmp_path, fault):
    path = tmp_path / "out.csv"
    path.write_text("older")
    with pytest.raises((InputError, KeyboardInterrupt)), whole_file(path) as draft:
        draft.write_text("half")
        raise fault
    assert path.read_text() == "older"
    assert list(tmp_path.iterdir()) == [path]


def test_the_file_appears_only_at_the_end(tmp_path):
    path = tmp_path / "out.json.gz"
    with whole_file(path) as draft:
        draft.write_text("all")
        assert draft.name == path.name and not path.exists()
    assert path.read_text() == "all"
    assert list(tmp_path.iterdir()) == [path]


def test_a_link_and_the_permissions_stay(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with whole_file(link) as draft:
        draft.write_text("new")
    assert link.is_symlink() and target.read_text() == "new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_pipe_is_written_in_place(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with whole_file(pipe) as draft:
        assert draft == pipe
    assert pipe.is_fifo()
