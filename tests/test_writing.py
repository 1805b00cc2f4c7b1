"""An atomic write respects the file that is there, and works on file systems that lack or delay things."""

import errno
import os
import stat
import sys
from pathlib import Path

import pytest

from divnorm.errors import RunError
from divnorm.report.folder import run_folder
from divnorm.store.writing import write_atomically

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's links, modes and locks")


@posix
def test_a_link_is_followed_even_to_a_file_that_is_not_there_yet(tmp_path):
    (link := tmp_path / "latest").symlink_to(Path("kept", "first"))
    for content in "old", "new":
        write_atomically(link, content)
        assert (link.is_symlink(), (tmp_path / "kept" / "first").read_text()) == (True, content)


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_a_file_keeps_its_mode_and_is_private_while_it_is_written(mode, tmp_path, monkeypatch):
    (usual := tmp_path / "usual").touch()
    write_atomically(path := tmp_path / "file", "old")
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(mode)
    during = []
    monkeypatch.setattr(os, "fsync", lambda number: during.append(stat.S_IMODE(os.fstat(number).st_mode)))
    write_atomically(path, "new")
    assert (during, stat.S_IMODE(path.stat().st_mode)) == ([0o600], mode)


def test_a_read_only_file_or_a_folder_is_not_replaced(tmp_path):
    (path := tmp_path / "file").write_text("old")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"read-only.*file"):
        write_atomically(path, "new")
    assert path.read_text() == "old"
    with pytest.raises(OSError, match="Give the path of a file"):
        write_atomically(tmp_path, "new")


@posix
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="Give the path of a file"):
        write_atomically(pipe, "text")
    assert pipe.is_fifo()


def test_a_file_that_another_program_holds_is_replaced_once_it_lets_go(tmp_path, monkeypatch):
    waited, replace = [], Path.replace

    def held_for_a_second(source, target):
        if sum(waited) < 1:
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", held_for_a_second)
    monkeypatch.setattr("time.sleep", waited.append)
    write_atomically(path := tmp_path / "table.csv", "first")
    waited[:] = [-3600]
    with pytest.raises(PermissionError, match=r"close it.*table\.csv"):
        write_atomically(path, "second")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("first", [path])


@posix
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_folder_has_one_writer_on_a_file_system_without_locks(code, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    with run_folder(tmp_path, {}):
        marker = (tmp_path / ".run.lock.held").read_text()
        with pytest.raises(RunError, match=r"Another run.*\.run\.lock\.held"), run_folder(tmp_path, {}):
            pass
    assert not (tmp_path / ".run.lock.held").exists()

    # A killed run leaves its marker. No process has an id above 2^22.
    (tmp_path / ".run.lock.held").write_text(marker.replace(str(os.getpid()), str(1 << 23), 1))
    with run_folder(tmp_path, {}):
        assert (tmp_path / ".run.lock.held").read_text() == marker
