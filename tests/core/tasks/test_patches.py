import difflib
import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from si2ca.core.tasks.repository.patches import get_changed_paths, reverse_patch
from support.small_repository import commit_files, run_git, write_files

TEXTS = st.lists(
    st.sampled_from(["a\n", "b\r\n", "-- a/x\n", "++ b/x\n", "\n", "@@\n"]), min_size=1
)


def apply_patch(directory, patch):
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=directory, check=True)


@settings(max_examples=25)
@given(TEXTS, TEXTS)
def test_a_reversed_patch_undoes_any_edit(tmp_path_factory, before, after):
    directory = tmp_path_factory.mktemp("edit")
    after = [*after, "end\n"]
    write_files(directory, {"f": "".join(after)})
    patch = "".join(difflib.unified_diff(before, after, "a/f", "b/f"))
    apply_patch(directory, reverse_patch(patch))
    assert (directory / "f").read_bytes() == "".join(before).encode()
    assert get_changed_paths(patch) == {"f"}


def test_additions_deletions_renames_modes_and_binaries_are_reversed(tmp_path):
    files = {"gone": "1\n", "old name": "2\n" * 9, "tool": "", "bin": b"\0\1", "tail": "no newline"}
    before = commit_files(tmp_path, files)
    (tmp_path / "gone").unlink()
    (tmp_path / "old name").rename(tmp_path / "new name")
    (tmp_path / "tool").chmod(0o755)
    commit_files(tmp_path, {"né": "3\n", "bin": b"\0\2", "tail": "newline\n"})
    patch = run_git(tmp_path, "diff", "--binary", "-M", before)
    assert get_changed_paths(patch) == {*files, "new name", "né"}
    apply_patch(tmp_path, reverse_patch(patch))
    run_git(tmp_path, "add", "-A")
    assert run_git(tmp_path, "diff", "--cached", before) == ""
