"""Only the answer of a reply is executed or graded, and inner fences do not end a block."""

import json
import random

import pytest

import si2ca
from si2ca import ExecutionReward, Message
from si2ca.core.environments.shell import extract_commands
from si2ca.core.text.code_blocks import extract_code
from si2ca.core.text.reasoning import split_reasoning
from support.scripted import PLUGIN, register_tasks
from support.toy_tasks import make_addition_task

REJECTED, CHOSEN = "```bash\nrm -rf src\n```", "```bash\nls\n```"
MARKDOWN = "# Usage\n\n```python\nimport a\n```\n\nDon't run:\n\n```bash\nrm -rf src\n```\n"


def get_commands(content):
    return extract_commands(Message(role="assistant", content=content), native=False)


@pytest.mark.parametrize(
    "content",
    [
        f"<think>\n{REJECTED}\nNo.\n</think>\n\n{CHOSEN}",
        f"<think>{REJECTED}</think>{CHOSEN}",
        f"<think> {REJECTED}\nno </think> run this:\n{CHOSEN}",
        f"{REJECTED}\nNo.\n</think>\n{CHOSEN}",
        f"{REJECTED}\nNo.</think>{CHOSEN}",
        f"{REJECTED}</think>\n{CHOSEN}",
        f"```bash\nrm -rf src\n</think>\n{CHOSEN}",
        f"<think>```bash\nrm -rf src</think>\n{CHOSEN}",
        f"<think>I write `</think>` later.\n{REJECTED}\n</think>\n{CHOSEN}",
        f"Sure. <think> maybe\n{REJECTED}\n</think>\n{CHOSEN}",
        f"<think>a</think>\n{CHOSEN}\n<think>\n{REJECTED}\n</think>",
        f"{CHOSEN}\n<think>\n{REJECTED}",
        f"[THINK]{REJECTED}\n[/THINK]\n{CHOSEN}",
        f"<think>\r\n{REJECTED}\r\n</think>\r\n{CHOSEN}",
        f"{CHOSEN}\nThis finds the </think> tags and `</think>`.",
        f"I look for the <think> tag:\n{CHOSEN}",
    ],
)
def test_only_commands_outside_reasoning_are_extracted(content):
    assert get_commands(content) == ["ls"]


def test_unfinished_reasoning_has_no_answer():
    assert split_reasoning(f"<think>\n{REJECTED}\nBut") == (f"{REJECTED}\nBut", "", True)


@pytest.mark.parametrize(
    "command",
    [
        f"cat > README.md <<'EOF'\n{MARKDOWN}EOF",
        f'cat <<"END OF FILE" > README.md\n{MARKDOWN}END OF FILE\nls',
        f"cat > README.md <<-EOF\n{MARKDOWN}\tEOF",
        f"cat > a <<A; cat > b <<B\na\nA\n{MARKDOWN}B",
        f"git commit -m \"$(cat <<'EOF'\n{MARKDOWN}EOF\n)\"",
        "cat > a.md <<\\EOF\n```\nEOF",
        "echo '# Usage\n```bash\nrm -rf src\n```\n' > README.md",
        "cat > template <<EOF\n<think>\na\n</think>\nEOF",
        "grep -c </think> a",
        'echo $((1<<n)); python -c "print(1 << n)"; cat <<< a  # <<EOF',
        "echo don't",
    ],
)
def test_a_command_is_extracted_whole(command):
    assert get_commands(f"```bash\n{command}\n```\nThat's it:\n{CHOSEN}") == [command, "ls"]


def test_examples_in_an_unterminated_heredoc_or_a_markdown_block_are_not_commands():
    assert get_commands(f"```bash\ncat > README.md <<EOF\n{MARKDOWN}```") == []
    excerpt = "```bash\ncat > a <<EOF\n...\n```\n"
    assert get_commands(f"{excerpt}Again:\n```bash\ncat > a <<EOF\nb\nEOF\n```") == []
    assert get_commands(f"```markdown\n{MARKDOWN}```\n{CHOSEN}") == ["ls"]


def test_a_docstring_may_contain_fences_and_tags():
    code = f'def f(text):\n    """Parse <think>.\n{MARKDOWN}"""\n    return text.split("</think>")'
    assert extract_code(split_reasoning(f"<think>a</think>```python\n{code}\n```").answer) == code


def test_a_stray_quote_does_not_join_two_blocks():
    excerpt = '```\n    """\n    return a\n```\n'
    assert get_commands(f"{excerpt}And here:\n{excerpt}{CHOSEN}") == ["ls"]
    assert get_commands("```bash\necho don't\n```\nIt prints:\n```\ndon't\n```") == ["echo don't"]


def test_verify_grades_only_the_answer(tmp_path):
    right, wrong = (f"```python\ndef add(x): return x + {n}\n```" for n in (1, 2))
    replies = [
        f"<think>\n{wrong}\n</think>\n{right}",
        f"<think>\n{right}\n</think>\nNo.",
        f"<think>\n{right}",
    ]
    rows = (json.dumps({"task_id": "add-1", "solution": reply}) for reply in replies)
    (tmp_path / "solutions.jsonl").write_text("\n".join(rows))
    tasks, out = register_tasks([make_addition_task(1)]), tmp_path / "grades.jsonl"
    si2ca.verify(tasks, solutions=tmp_path / "solutions.jsonl", plugin=PLUGIN, out=out)
    verdicts = [json.loads(line)["verdict"] for line in out.read_text().splitlines()]
    assert [verdict == "passed" for verdict in verdicts] == [True, False, False]


def test_random_reasoning_never_changes_the_commands():
    generator = random.Random(0)
    fragments = [REJECTED, "```", "```bash", "cat <<EOF", "don't", '"', "\n", " ", "<think>"]
    for _ in range(500):
        reasoning = "\n".join(generator.choices(fragments, k=generator.randrange(8)))
        assert get_commands(f"<think>\n{reasoning}\n</think>\n{CHOSEN}") == ["ls"]


def test_execution_reward_grades_only_the_answer():
    right, wrong = (f"```python\ndef f():\n    return {value}\n```" for value in (1, 2))
    completions = [
        f"<think>\n{wrong}\n</think>\n{right}",
        f"<think>\n{right}\n</think>\nI give up.",
        f"<think>\n{right}\nBut",
        f"{right}\nBut",
        'def f():\n    return len("""\n</think>""") - 8',
    ]
    prompts = ["", "", "", "Write f.<think>\n", ""]
    with ExecutionReward(format_bonus=0.5) as reward:
        rewards = reward(prompts, completions, tests=[["assert f() == 1"]] * len(completions))
    assert rewards == [1.5, 0, 0, 0, 1]
