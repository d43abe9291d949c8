"""The solution is graded, not the usage example or the output that follows it."""

import pytest

from si2ca.core.text.solution_block import select_solution_block

FUNCTION = "def add(a, b):\n    return a + b"
PROGRAM = "print(sum(map(int, input().split())))"
TESTS = [
    "from solution import add\ndef test_add():\n    result = add(1, 2)\n    assert result == 3"
]


def format_reply(*blocks):
    return "\nNext:\n".join(f"```{tag}\n{code}\n```" for tag, code in blocks)


@pytest.mark.parametrize(
    "other_block",
    [
        ("", "3"),
        ("", "The sum is 3"),
        ("python", "print(add(1, 2))"),
        ("python", "result = add(1, 2)"),
        ("python", ">>> add(int(input()), 2)\n3"),
        ("python", "def main():\n    print(add(1, 2))\nmain()"),
        ("python", "def test_add():\n    assert add(1, 2) == 3"),
    ],
)
@pytest.mark.parametrize(("solution", "tests"), [(FUNCTION, TESTS), (PROGRAM, [])])
@pytest.mark.parametrize("tag", ["python", ""])
def test_the_solution_is_selected_in_either_order(other_block, solution, tests, tag):
    for blocks in ([(tag, solution), other_block], [other_block, (tag, solution)]):
        assert select_solution_block(format_reply(*blocks), tests) == solution


@pytest.mark.parametrize("revision", ["def add(a, b): return b + a", "def add(a, b) return"])
def test_a_revision_replaces_the_first_version_even_if_it_does_not_parse(revision):
    reply = format_reply(("python", FUNCTION), ("", revision), ("", "3"))
    assert select_solution_block(reply, TESTS) == revision


@pytest.mark.parametrize("solution", ["add = lambda a, b: a + b", "    return a + b"])
def test_a_solution_without_a_def_statement_is_selected(solution):
    reply = format_reply(("python", solution), ("python", "print(add(1, 2))"))
    assert select_solution_block(reply, TESTS) == solution
