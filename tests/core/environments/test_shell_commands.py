import gzip
import json
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from si2ca.core.environments.shell import SHELL_LANGUAGE_TAGS, make_shell_action
from si2ca.core.environments.shell_syntax import compute_normalized_hash, parse_shell
from si2ca.core.environments.shell_write_detection import may_write
from si2ca.core.text.code_blocks import find_code_blocks

READ_ONLY_COMMANDS = r"""
ls > /dev/null
grep -rn "a > b" . 2>&1 | head -5
echo 'rm -rf x; sed -i s/a/b/ f'  # > out
cd src && sed -n '1,20p' a.py
nl -ba a.py | sed -n '/raw input/p'
find . -name '*.py' -exec grep -l x {} \;
find . -name '*.py' | xargs -n 1 wc -l
git -C . --no-pager log -3 && git diff && git stash list
PYTHONPATH=src timeout 20 python -W ignore -m pytest -x tests > /tmp/log
python3 tests/runtests.py forms
for f in *.py; do cat "$f"; done
[ -f a ] && [[ a > b ]] && (( 2 > 1 ))
awk '$1 > 3 {print $2}' f
bash -c 'ls -l'
echo oops >&2
pip list
""".strip().split("\n")
WRITING_COMMANDS = [
    *r"""
rm a.py
git apply fix.patch
git checkout -- a.py
git stash
git -C log rm a
python fix.py
python -c "open('a', 'w')"
echo x>a
ls &>> log
> a
cat a | tee b
sed -Ei.bak s/a/b/ f
sed 2>/dev/null -i s/a/b/ f
sed -n 's/a/b/w out' f
perl -pi -e s/a/b/ f
find . -name '*.orig' -delete
find . -name x -exec rm {} +
ls | xargs -I{} mv {} old
ls | xargs rm -f
echo $(touch a)
env A=1 nice -n 5 cp a b
sort -o a a
awk '{print > "out"}' f
sh -c "cd x; rm y"
echo a > /tmp/../work/a
$EDITOR a
if ls; then
""".strip().split("\n"),
    "cat <<'EOF' > a.py\nx = 1\nEOF",
    "cat > a.py <<EOF\nx = 1\nEOF",
    "cat <<EOF | tee a.py\nx = 1\nEOF",
    "ls\nrm a",
]


@pytest.mark.parametrize("command", [*READ_ONLY_COMMANDS, "cat <<'EOF'\nrm -rf . > x\nEOF"])
def test_read_only_command_is_not_classified_as_writing(command):
    assert not may_write(command)


@pytest.mark.parametrize("command", WRITING_COMMANDS)
def test_modifying_command_is_classified_as_writing(command):
    assert may_write(command)


@pytest.mark.parametrize(
    "variants",
    [
        ["ls -la src", "  ls   -la \\\n  src  # look\n", "'ls' \"-la\" s'r'c;"],
        ["cd a&&ls|wc -l>out", "# count\ncd a && ls | wc -l > out"],
        ["a; b", "a\n\nb"],
        [r'grep "a\|b c" f', r"grep 'a\|b c' f", r"grep a\\\|b\ c f"],
        ["head -n 5 f", "head -n '5' f"],
    ],
)
def test_normalized_hash_ignores_whitespace_comments_and_quoting(variants):
    assert len(set(map(compute_normalized_hash, variants))) == 1


def test_different_commands_have_different_hashes():
    commands = [
        *("ls *", "ls '*'", "echo $a", 'echo "$a"', "echo '$a'", "ls ~", "ls '~'"),
        *("echo a b", "echo 'a b'", "echo 'a  b'", "echo a\nb", "echo a\\\nb", "echo a#b"),
        *("echo 2>x", "echo 2 >x", "echo 0>x", "echo 0 >x", "echo {a,b}", "echo '{a,b}'"),
        *("a=1 b", "'a=1' b", "time a", "'time' a", "a & b", "a; b", "a && b", "a | b"),
        *("! a", "!a", "!\na", "echo ==''", "echo == ''"),
        *("echo", "echo ''", "echo a", "echo a\r", "echo \\ a", "echo a ';' b"),
        *("cat <<E\n a\nE", "cat <<E\n  a\nE", "cat <<'E'\n a\nE", "cat <<E\n a # b\nE"),
    ]
    assert len(set(map(compute_normalized_hash, commands))) == len(commands)


FRAGMENTS = [
    "p",
    "a",
    "2",
    "'",
    '"',
    "\\",
    "#",
    ";",
    "|",
    "$v",
    "*",
    ">&2",
    "(",
    ")",
    "=",
    "{",
    "}",
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*FRAGMENTS, " ", "\n"]), max_size=7), st.data())
def test_commands_with_equal_hashes_have_equal_output_in_bash(tmp_path_factory, fragments, data):
    def run_in_bash(command):
        script = f"v='x  y'; p() {{ printf '<%s>' \"$@\"; }}\n{command}"
        directory = tmp_path_factory.getbasetemp()
        return subprocess.run(["bash", "-c", script], capture_output=True, cwd=directory).stdout

    index = data.draw(st.integers(0, len(fragments)))
    extra = data.draw(st.sampled_from([" ", "\n", "\\\n", "''", "\\", " #"]))
    original, modified = (
        "p " + "".join(fragments),
        "p " + "".join([*fragments[:index], extra, *fragments[index:]]),
    )
    assert compute_normalized_hash(original) != compute_normalized_hash(modified) or run_in_bash(
        original
    ) == run_in_bash(modified)


def test_very_long_and_deeply_nested_commands_are_hashed():
    for command in ("ls && " * 3000 + "ls", "(" * 3000 + "ls" + ")" * 3000, "env " * 3000 + "rm x"):
        assert (
            make_shell_action([command]).normalized_hash
            != make_shell_action([command + " y"]).normalized_hash
        )


def test_every_command_of_real_agent_runs_is_classified(shared_data):
    with gzip.open(shared_data / "agent_runs" / "swe_100.jsonl.gz") as lines:
        messages = [message for line in lines for message in json.loads(line)["messages"]]
    replies = (message["content"] for message in messages if message["role"] == "assistant")
    commands = [
        block for reply in replies for block in find_code_blocks(reply, SHELL_LANGUAGE_TAGS)
    ]
    classifications = [
        (make_shell_action([command]).writes, parse_shell(command) is not None)
        for command in commands
    ]
    assert len(classifications) > 4000
    assert sum(parsed for _, parsed in classifications) > 0.99 * len(classifications)
    assert {writes for writes, _ in classifications} == {True, False}
