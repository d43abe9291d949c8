import ast
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from si2ca.core.task_generation.mutations import list_mutations

pytestmark = pytest.mark.usefixtures("working_directory")


def generate_mutants(body):
    source = f"def f(a, b):\n    {body}\n".encode()
    return {
        mutation.apply_to(source).decode().partition("\n")[2].strip()
        for mutation in list_mutations(source)
    }


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return (a) < (b)", {"return (a) <= (b)", "return (a) > (b)"}),
        ("return a is not b", {"return a is b"}),
        ("return not a or b", {"return a or b", "return not a and b"}),
        ("return 'é' if a else 0", {"return 'é' if not a else 0", "return 'é' if a else 1"}),
        ("return min(a, b)", {"return max(a, b)"}),
        ("return g(a, b)", {"return g(b, a)"}),
        ("a.sort()\n    return a", {"return a"}),
        ("a.sort()", set()),
        ("raise ValueError(a + 1)", set()),
        ("return f'{a + 1}' + '<'", set()),
    ],
)
def test_each_mutant_has_one_small_change(body, expected):
    assert generate_mutants(body) == expected


def test_only_function_bodies_are_mutated_and_mutations_name_their_function():
    source = (
        b"N = 1\nclass A:\n    n = 2\n    @wrap(3)\n    def f(self, x=4):\n        return True\n"
    )
    (mutation,) = list_mutations(source)
    assert (mutation.function, list(mutation.lines)) == ("A.f", [6])


@pytest.mark.parametrize("source", [b"def f(:", b"def f():\n  return '\xff' < 1", b"\0"])
def test_invalid_python_has_no_mutations(source):
    assert list_mutations(source) == []


LIBRARY = Path(textwrap.__file__).read_bytes()
ENCODED_SOURCES = [LIBRARY, b"\xef\xbb\xbf" + LIBRARY.replace(b"\n", b"\r\n")]
CASES = [(source, mutation) for source in ENCODED_SOURCES for mutation in list_mutations(source)]


@given(st.sampled_from(range(len(CASES))))
def test_mutants_of_real_code_parse_and_differ(index):
    source, mutation = CASES[index]
    assert ast.dump(ast.parse(mutation.apply_to(source))) != ast.dump(ast.parse(source))
