import errno
import os
import shutil

import pytest

from sparkinfer import OptionError, deletion
from tests.files import files_in, write

OLD, USERS = {"a": "old", "sub/b": "old"}, {"notes": "mine", "mine/c": "mine"}
NEW = {"a": "new", "d": "new", "other/e": "new"}


def replace(folder, files):
    with deletion.replacing(folder, OLD) as new:
        return write(new, files)


@pytest.mark.parametrize("renames", [True, False])
def test_new_files_take_the_place_of_ours_and_of_no_others(tmp_path, monkeypatch, renames):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if not renames:
        monkeypatch.setattr(os, "rename", refuse)
    write(tmp_path, OLD)
    expected = write(tmp_path, USERS) | replace(tmp_path, NEW)
    assert files_in(tmp_path) == expected
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {"mine", "other"}


@pytest.mark.parametrize("failing", range(len(OLD) + len(NEW)))
def test_a_failure_at_any_move_leaves_the_folder_as_it_was(tmp_path, monkeypatch, failing):
    before, moves, move = write(tmp_path, OLD | USERS), iter(range(99)), shutil.move

    def fail_once(source, target, copy):
        if next(moves) == failing:
            target.write_text("half")
            raise OSError(errno.ENOSPC, "No space left on device")
        move(source, target, copy)

    monkeypatch.setattr(shutil, "move", fail_once)
    with pytest.raises(OSError, match="No space"):
        replace(tmp_path, NEW)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("name", ["notes", "mine", "link/new", "dangling"])
def test_nothing_is_written_over_a_users_file_or_through_a_link(tmp_path, name):
    before = write(tmp_path, OLD | USERS)
    (tmp_path / "link").symlink_to("mine")
    (tmp_path / "dangling").symlink_to("nowhere")
    with pytest.raises(OptionError, match="is in the way"):
        replace(tmp_path, {name: "new"})
    assert files_in(tmp_path) == before
