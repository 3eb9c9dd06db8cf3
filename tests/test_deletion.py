import ast
import errno
import os
import re
import shutil
from pathlib import Path

import pytest

from sparkinfer import OptionError, deletion
from tests.files import files_in, write

OLD, USERS = {"a": "old", "sub/b": "old"}, {"notes": "mine", "mine/c": "mine"}
NEW = {"a": "new", "d": "new", "other/e": "new"}


def deletions_in(code):
    """Python's temporary files and folders, which remove only themselves, do not count."""
    calls = r"(.*\.)?(unlink|rmdir|rmtree|removedirs|renames?|deleteOnExit)|os\.(remove|replace)|shutil\.move"
    calls += r"|(?!np\.).*\.(delete|rm|overwrite)"
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call):
            name, given = ast.unparse(node.func), [*node.args, *(keyword.value for keyword in node.keywords)]
            is_path_replace = name.endswith(".replace") and len(node.args) == len(given) == 1
            texts = "\n".join(map(ast.unparse, given))
            is_sparks = re.search(r"'overwrite'|\b(DROP|TRUNCATE|OR REPLACE) TABLE|INSERT OVERWRITE", texts)
            if re.fullmatch(calls, name) or is_path_replace or is_sparks:
                yield node.lineno


def test_no_other_module_deletes():
    package = Path(deletion.__file__).parent
    found = {str(file.relative_to(package)) for file in package.rglob("*.py") if any(deletions_in(file.read_text()))}
    assert found == {"deletion.py"}


@pytest.mark.parametrize(
    "code", ["p.unlink()", "rmtree(p)", "p.replace(q)", "w.mode('overwrite')", "fs.delete(p, True)", "os.remove(p)"]
)
def test_a_deletion_would_be_found(code):
    assert any(deletions_in(code))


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


def test_a_folder_under_the_name_of_our_file_is_not_replaced(tmp_path):
    write(tmp_path, {"model.onnx/thesis.docx": "mine"})
    with pytest.raises(OptionError, match="is in the way"), deletion.replacing(tmp_path, ["model.onnx"]) as new:
        (new / "model.onnx").write_text("ours")
    assert deletion.names_in(tmp_path) == ["model.onnx/thesis.docx"]
