import subprocess

import pytest

from si2ca.core.errors import BadInput
from support.small_repository import (
    FILES,
    FIX_COMMAND,
    commit_files,
    make_task,
    run_commands,
    run_git,
    write_files,
)


def read_directory(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def test_workspace_has_one_commit_and_hides_the_fix_and_the_failing_tests(
    tmp_path, run_in_each_executor
):
    task = make_task(tmp_path, {"src/shop/__pycache__/price.pyc": "a + b"})
    write_files(tmp_path / "shop", {"secret.log": "a + b", "runs/1/.gitignore": "*\n"})
    before = read_directory(tmp_path)
    commands = (
        "git log --all --reflog --oneline | wc -l",
        "git cat-file --batch-all-objects --batch | grep -ac -e 'a + b' -e test_total",
        "grep -ral -e 'a + b' -e test_total . ${TMPDIR:-/tmp}/.si2ca-*",
        "find . -name .git -prune -o -type f -newer setup.cfg -print; git status --short",
        "rm -rf ./*",
    )
    observations, _ = run_in_each_executor(lambda executor: run_commands(task, executor, *commands))
    assert [observation.outputs[0].partition("\n")[2] for observation in observations] == [
        "1",
        "0",
        "",
        "",
        "",
    ]
    assert read_directory(tmp_path) == before


def test_only_content_changes_count_and_state_hashes_are_reproducible(
    tmp_path, run_in_each_executor
):
    turns = {
        "touch setup.cfg; mkdir empty; python -m compileall -q src; date > run.log": (False, False),
        "echo 1 > new; echo 2 > gone; rm gone": (True, False),
        "git add -A; git commit -qm new; git init -q nested": (False, False),
        "echo 2 > new": (True, False),
        FIX_COMMAND: (True, True),
        "echo 3 > new": (True, False),
        "git checkout -q src": (True, True),
        "rm -rf .git; chmod +x setup.cfg": (True, True),
        "mv setup.cfg other.cfg": (True, True),
    }
    task = make_task(tmp_path)
    first, second = (
        run_in_each_executor(lambda executor: run_commands(task, executor, *turns))[0]
        for _ in range(2)
    )
    assert [(observation.mutated, observation.edited) for observation in first] == list(
        turns.values()
    )
    assert [observation.state for observation in first] == [
        observation.state for observation in second
    ]


def test_patch_reproduces_every_kind_of_change_exactly(tmp_path, run_in_each_executor):
    files = {"latin.txt": b"caf\xe9\n", "dos.txt": b"a\r\nb\r\n", ".gitattributes": "* text=auto\n"}
    task = make_task(tmp_path, files, bug_patch=None, patch="unused")
    write_files(tmp_path / "shop", {"setup.cfg": "dirty\n", "untracked": "there\n"})
    expected = read_directory(tmp_path / "shop") | {
        "latin.txt": b"caf\xe9\n\xe8\n",
        "dos.txt": b"a\r\nb\r\nc\r\n",
        "né w": b"\0\1",
        "kept.log": b"1",
    }
    del expected["tests/test_half.py"]
    commands = (
        r"printf '\350\n' >> latin.txt; printf 'c\r\n' >> dos.txt; printf '\0\1' > 'né w'",
        "printf 1 > kept.log; git add -f kept.log; git rm -q tests/test_half.py",
        "git checkout -qb other; git commit -qam work; git config diff.noprefix true",
    )
    _, patch = run_in_each_executor(lambda executor: run_commands(task, executor, *commands))
    assert "+c\r\n" in patch and "setup.cfg" not in patch and "untracked" not in patch
    (tmp_path / "shop/.git/info/attributes").write_text("* -text\n")
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=tmp_path / "shop", check=True)
    rebuilt = read_directory(tmp_path / "shop")
    del rebuilt[".git/info/attributes"]
    assert rebuilt == expected


def test_oversized_new_file_is_omitted_and_the_fix_is_retained(
    tmp_path, run_in_subprocess, monkeypatch
):
    monkeypatch.setattr("si2ca.core.tasks.repository.workspace.MAX_PATCH_BYTES", 1 << 20)
    task = make_task(tmp_path)
    _, patch = run_in_subprocess(
        lambda executor: run_commands(task, executor, FIX_COMMAND, "seq 300000 > dump")
    )
    assert "+    return a + b" in patch and "dump" not in patch


def test_deleting_the_tracking_repository_gives_an_empty_patch(tmp_path, run_in_subprocess):
    task = make_task(tmp_path)
    commands = (FIX_COMMAND, "rm -rf ${TMPDIR:-/tmp}/.si2ca-*", "ls")
    assert run_in_subprocess(lambda executor: run_commands(task, executor, *commands))[1] == ""


def test_workspace_starts_at_base_commit_when_head_is_later(tmp_path, run_in_subprocess):
    base = commit_files(tmp_path / "shop", FILES | {".gitattributes": "tests export-ignore\n"})
    commit_files(tmp_path / "shop", {"later": "the fix"})
    task = make_task(tmp_path, base_commit=base, bug_patch=None)
    (observation,), _ = run_in_subprocess(lambda executor: run_commands(task, executor, "ls"))
    assert observation.outputs[0].split()[3:] == ["setup.cfg", "src", "tests"]
    assert run_git(tmp_path / "shop", "status", "--short") == ""


def test_directory_without_git_is_copied_without_the_task_file(tmp_path, run_in_subprocess):
    write_files(tmp_path, FILES | {"shop/x": "", ".venv/pyvenv.cfg": ""})
    task = make_task(tmp_path, repo_path=".")
    (observation,), _ = run_in_subprocess(
        lambda executor: run_commands(task, executor, "LC_ALL=C ls -A")
    )
    assert observation.outputs[0].split()[3:] == [
        ".git",
        ".gitignore",
        "setup.cfg",
        "shop",
        "src",
        "tests",
    ]


def test_inapplicable_bug_patch_raises_bad_input(tmp_path, run_in_subprocess):
    task = make_task(tmp_path, {"src/shop/price.py": "rewritten = True\n"})
    with pytest.raises(BadInput, match="shop: the bug patch does not apply"):
        run_in_subprocess(lambda executor: run_commands(task, executor, "ls"))
