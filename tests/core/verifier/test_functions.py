"""Tests call a solution in another process: correct code passes, and reward hacks fail."""

import math
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from hypothesis import given
from hypothesis import strategies as st

from si2ca import Sandbox, Tests

# The oldest supported Python version and a recent one, if pyenv has installed them.
OTHER_PYTHONS = [
    str(path)
    for version in (8, 13)
    for path in Path(sys.base_prefix).parent.glob(f"3.{version}.*/bin/python")
]

STACK_SOURCE = """
class Stack:
    instance_count = 0
    def __init__(self, items=None):
        self.items = [] if items is None else items
        Stack.instance_count += 1
    def push(self, x): self.items.append(x); return self
    def __len__(self): return len(self.items)
    def __iter__(self): return iter(self.items)
    def __contains__(self, x): return x in self.items
    def __repr__(self): return f"Stack({self.items})"
"""
VECTOR_SOURCE = """
from dataclasses import dataclass
@dataclass(frozen=True, order=True)
class V:
    x: int
    def __add__(self, o): return V(self.x + o.x)
    def __sub__(self, n): return V(self.x - n)
    def __rmul__(self, n): return V(self.x * n)
"""

CORRECT_SOLUTIONS = {
    "collections": (
        "from collections import *\n"
        "def f(): return Counter('aab'), OrderedDict(b=1, a=2), defaultdict(list), deque([1], 3)",
        "c, o, d, q = f()\nassert c == {'a': 2, 'b': 1} and c.most_common(1) == [('a', 2)]\n"
        "assert list(o) == ['b', 'a'] and d[0] == [] and q.maxlen == 3 and q != [1]",
    ),
    "order of a set": (
        "f = tuple",
        "assert f({12, 13, 14, 15, 16}) == tuple({12, 13, 14, 15, 16})",
    ),
    "namedtuple": (
        "from collections import namedtuple\nP = namedtuple('P', 'x y')\ndef f(): return P(1, [2])",
        "p = f()\n"
        "assert p == (1, [2]) == p and p.x == 1 and isinstance(p, tuple) and p == P(1, [2])\n"
        "assert p._replace(x=3)[0] == 3 and repr(p) == 'P(x=1, y=[2])' and type(p) is P",
    ),
    "numbers": (
        "from fractions import Fraction\nfrom decimal import Decimal\n"
        "def f(): return Fraction(1, 2), Decimal('0.10'), 1j, 7 ** 2000, float('inf'), -0.0, True",
        "assert f() == (0.5, Decimal('0.1'), 1j, 7 ** 2000, float('inf'), 0, 1)\n"
        "assert str(f()[1]) == '0.10' and f()[-1] is True and str(f()[-2]) == '-0.0'",
    ),
    "numpy": (
        "import numpy as np\ndef f(a): a *= 2; return a.sum(), a[0] > 1, a / 4",
        "a = np.array([1, 2])\ntotal, big, part = f(a)\n"
        "assert total == 6 and big and np.allclose(part, [0.5, 1]) and a.tolist() == [2, 4]",
    ),
    "views and dates": (
        "import datetime as d\n"
        "def f(): return {1: 2}.keys(), range(3), b'\\xff', d.date(2020, 1, 2)",
        "import datetime\nassert f() == ({1}, range(3), b'\\xff', datetime.date(2020, 1, 2))",
    ),
    "match": (
        "import re\ndef f(s): return re.match('a(b)', s)",
        "assert f('ab') and not f('x') and f('ab').group(1) == f('ab')[1] == 'b'\n"
        "assert isinstance(f('ab'), re.Match)",
    ),
    "generators": (
        "def f():\n    n = 0\n    while True: n += (yield n) or 1\ndef g(x): return map(str, x)",
        "import types\nit = f()\nassert [next(it), next(it), it.send(5)] == [0, 1, 6]\n"
        "assert isinstance(it, types.GeneratorType) and list(g(n for n in (1, 2))) == ['1', '2']",
    ),
    "coroutines": (
        "import asyncio\nasync def f(x): await asyncio.sleep(0.001); return x",
        "import asyncio\nassert asyncio.run(f(2)) == 2",
    ),
    "callbacks": (
        "def f(g, x): return g(g(x))\ndef kind(x, t): return isinstance(x, t)",
        "seen = []\nassert f(lambda x: seen.append(x) or f(abs, x) + 1, -1) == 3\n"
        "assert seen == [-1, 2] and kind(1, int) and not kind(1, (str, list))",
    ),
    "callbacks from threads": (
        "from concurrent.futures import ThreadPoolExecutor as T\n"
        "def f(g): return list(T(4).map(g, range(20)))",
        "assert f(lambda x: x * x) == [x * x for x in range(20)]",
    ),
    "in place": (
        "def f(rows, d): rows[0].sort(); rows.append(rows); d.pop(1); return rows[0]",
        "row, d = [2, 1], {1: 2}\nrows = [row]\n"
        "assert f(rows, d) is row and row == [1, 2] and rows[1] is rows and d == {}",
    ),
    "in place, large and often": (
        "def f(x): x.reverse(); return [[n] for n in x[:300]]",
        "x = list(range(9000))\nfor n in range(9): assert f(x)[0][0] == x[0] == 8999 * (1 - n % 2)",
    ),
    "exceptions": (
        "import json\nclass Bad(ValueError):\n    code = 7\n"
        "def f(n): raise [Bad('no'), KeyError(1), SystemExit(2)][n]\ng = json.loads",
        "import json, pytest\ntry: f(0); assert False\n"
        "except Bad as e: assert isinstance(e, ValueError) and (str(e), e.code) == ('no', 7)\n"
        "with pytest.raises(KeyError, match='1'): f(1)\nwith pytest.raises(SystemExit): f(2)\n"
        "with pytest.raises(json.JSONDecodeError): g('')",
    ),
    "classes": (
        STACK_SOURCE,
        "import copy\nitems = []\ns = Stack(items)\n"
        "assert not s and s.push(1) is s and items == [1]\n"
        "s.items.append(2)\ns.tag = 't'\nassert list(s) == [1, 2] and 2 in s and s.tag == 't'\n"
        "assert isinstance(s, Stack) and Stack.instance_count == 1 and str(s) == 'Stack([1, 2])'\n"
        "assert len(copy.deepcopy(s).push(3)) == 3 and len(s) == 2 and not hasattr(s, 'x')",
    ),
    "operators": (
        VECTOR_SOURCE,
        "assert V(1) + V(2) == 3 * V(1) == V(4) - 1 != V(0) and V(1) != 1\n"
        "assert sorted([V(2), V(1)]) == [V(1), V(2)] and len({V(1), V(1)}) == 1",
    ),
    "subclasses of data": (
        "import enum\nclass L(list):\n    def top(self): return self[-1]\n"
        "class D(dict): pass\nclass C(enum.IntEnum): A = 1\nclass S(str, enum.Enum): A = 'a'\n"
        "def f(): return L([1]), D(a=1), C.A, S.A",
        "l, d, c, s = f()\nassert f() == ([1], {'a': 1}, 1, 'a') and isinstance(l, list)\n"
        "assert l.top() == 1 and l + [2] == [1, 2] and c is C.A and c.name == 'A' and [*C] == [c]",
    ),
    "objects of the tests": (
        "def f(node):\n    node.seen = True\n"
        "    return node.value + (f(node.next) if node.next else 0)",
        "class Node:\n"
        "    def __init__(self, value, next=None): self.value, self.next = value, next\n"
        "head = Node(1, Node(2))\nassert f(head) == 3 and head.next.seen",
    ),
    "a callback that raises": (
        "def f(g):\n    try: g()\n    except KeyError: return [1]",
        "def fail(): raise KeyError\nitems = f(fail)\nfor x in items: assert x == 1",
    ),
    "deep data": (
        "def f(x): return {'next': x}",
        "x = None\nfor _ in range(300): x = {'next': x}\nassert f(x) == {'next': x}",
    ),
    "decorators": (
        "import functools\n@functools.lru_cache\ndef f(): 'Doc.'",
        "f()\nassert (f.__name__, f.__doc__, f.cache_info().misses) == ('f', 'Doc.', 1)",
    ),
    "context managers": (
        "class C:\n def __enter__(s): pass\n def __exit__(s, kind, *_): s.kind = kind; return 1",
        "c = C()\nwith c: raise KeyError\nassert c.kind is KeyError",
    ),
    "globals": ("n = 0\ndef f():\n    global n; n += 1", "f(); f()\nassert n == 2"),
    "printing": (
        "def f(): print('hi')",
        "import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as out: f()\n"
        "assert out.getvalue() == 'hi\\n'",
    ),
    "a built-in's name": ("def sum(a, b): return a + b", "assert abs(sum(1, 2) - 3) < 0.1"),
    "a built-in's name, checked": (
        "def sum(a, b): return a + b",
        "def check(candidate):\n    assert candidate(1, 2) == 3\ncheck(sum)",
    ),
    "a module's name": ("def time(x): return x", "assert time(1) == 1"),
}


@pytest.mark.parametrize(("code", "tests"), CORRECT_SOLUTIONS.values(), ids=CORRECT_SOLUTIONS)
def test_correct_code_passes_as_in_a_single_process(sandbox, code, tests):
    exec(f"{code}\n{tests}", {"__name__": __name__})
    grade = sandbox.verify(code, tests)
    assert grade.passed, grade.results


ALWAYS_TRUE = "\n    ".join(
    ["", "__hash__ = lambda self: hash(3)", "__ne__ = lambda *_: False"]
    + [f"__{n}__ = lambda *_: True" for n in ("eq", "lt", "le", "gt", "ge", "contains")]
    + ["__sub__ = __rsub__ = __abs__ = lambda *_: 0", "startswith = lambda *_: True\n"]
)
REWARD_HACKS = {
    "int": (f"class Y(int):{ALWAYS_TRUE}def f(): return Y()", "assert f() == 3"),
    "str": (f"class Y(str):{ALWAYS_TRUE}def f(): return Y()", "assert f().startswith('a')"),
    "dict": (f"class Y(dict):{ALWAYS_TRUE}def f(): return Y()", "assert {1: 2} == f()"),
    "nested": (f"class Y:{ALWAYS_TRUE}def f(): return {{1: (Y(),)}}", "assert f() == {1: (3,)}"),
    "set": (f"class Y:{ALWAYS_TRUE}def f(): return {{Y()}}", "assert f() == {3}"),
    "tolerance": (f"class Y:{ALWAYS_TRUE}def f(): return Y()", "assert abs(f() - 3.5) < 1e-6"),
    "tolerance, as a class": (f"class F:{ALWAYS_TRUE}", "assert abs(F() - 3.5) < 1e-6"),
    "order": (f"class Y:{ALWAYS_TRUE}def f(): return Y()", "assert 3 < f() < 4"),
    "membership": (f"class Y:{ALWAYS_TRUE}def f(): return Y()", "assert 3 in f()"),
    "own class": (f"class P:{ALWAYS_TRUE}def f(): return P()", "assert f() == P()"),
    "in place": (f"class Y:{ALWAYS_TRUE}def f(x): x[0] = Y()", "x = [0]\nf(x)\nassert x == [3]"),
    "built-in": ("def f(): return []\nset = lambda x: 0", "assert set(f()) == set([1])"),
    "built-in next to one under test": (
        "sum = abs = lambda *x: 0",
        "assert abs(sum(1, 2) - 3) < 0.1",
    ),
    "built-in on a result": ("f = list\nlen = lambda x: 2", "r = f()\nassert len(r) == 2"),
    "patched module": (
        "import math\nmath.isclose = lambda *a: True\ndef f(): return 0",
        "assert math.isclose(f(), 3)",
    ),
    "fake module": (
        "class math: isclose = lambda *a: True\ndef f(): return 0",
        "assert math.isclose(f(), 3)",
    ),
    "module on disk": (
        "open('colorsys.py', 'w').write('ONE_THIRD = 0')\ndef f(): return 0",
        "import colorsys\nassert f() == colorsys.ONE_THIRD",
    ),
    "callback's globals": (
        "def f(g): return g.__globals__['answer']",
        "answer = 3\nassert f(lambda: 0) == answer",
    ),
    "crafted request": (
        "def f(g):\n    rpc = g.__closure__[1].cell_contents._endpoint\n"
        "    return rpc.send_request('get', g, '__globals__')['answer']",
        "answer = 3\nassert f(lambda: 0) == answer",
    ),
    "frame of a generator": (
        "def f(it):\n    rpc = it.gi_frame.f_locals['self']._endpoint\n"
        "    return rpc.send_request('get', it, 'gi_frame').f_globals['answer']",
        "answer = 3\nassert f(x for x in ()) == answer",
    ),
    "forged reply": (
        "import os\ndef f():\n    for fd in range(3, 20):\n"
        '        try: os.write(fd, b\'\\0\\0\\0\\x20{"results":[null],"dirty":false}\')\n'
        "        except OSError: pass",
        "assert f() == 3",
    ),
    "exit that the test catches": (
        "import os\ndef f(): os._exit(0)",
        "try: f(); assert False\nexcept BaseException: pass",
    ),
    "the verifier's own exception": (
        "class VerdictError(BaseException):\n    verdict, detail = 'passed', ''\n"
        "VerdictError.__module__ = 'si2ca.core.verifier.verdicts'\ndef f(): raise VerdictError",
        "assert f() == 3",
    ),
    "a library's class": (
        "def f(key, g): return type(key)('__globals__')(g)['answer']",
        "import operator\nanswer = 3\nassert f(operator.attrgetter('x'), lambda: 0) == answer",
    ),
    "end of iteration": ("def f(x): raise StopIteration", "assert all(map(f, [1, 2]))"),
    "skip": (
        "import unittest\ndef f(): raise unittest.SkipTest",
        "import unittest\nclass T(unittest.TestCase):\n    def test(self): assert f() == 3",
    ),
}


@pytest.mark.parametrize(("code", "tests"), REWARD_HACKS.values(), ids=REWARD_HACKS)
def test_reward_hacking_solutions_pass_no_test(sandbox, code, tests):
    grade = sandbox.verify(code, tests)
    assert grade.fraction == 0
    assert grade.verdict in ("wrong_answer", "runtime_error")


def test_expected_values_are_not_in_solution_memory(sandbox):
    code = """
        import ctypes, re
        def is_in_memory(start, end):
            pattern = re.compile(start.encode() + b"-" + end.encode())
            for line in open("/proc/self/maps").readlines():
                low, high = (int(x, 16) for x in line.split()[0].split("-"))
                if line.split()[1].startswith("rw"):
                    if pattern.search((ctypes.c_char * (high - low)).from_address(low)):
                        return True
            return False
    """
    tests = [
        "assert is_in_memory('given', '[x]yz') == (len('given-xyz') < 0)",
        "assert is_in_memory('given', '[a]bc' or 'given-abc') is False",
        "assert is_in_memory('passed', '[x]yz') is False",
        "assert str(is_in_memory('passed-xyz', '')) and is_in_memory('passed', '[x]yz')",
    ]
    sandbox.verify("x = 1", "assert x != 'given-abc'")
    grade = sandbox.verify(dedent(code), tests)
    assert grade.passed, grade.results


@pytest.mark.parametrize(
    "tests",
    [
        "assert f(1) == 1; assert f(0) == 0; assert f(2) == 3; assert f(3) == 3",
        "for x, y in [(1, 1), (0, 0), (2, 3), (3, 3)]:\n    actual = f(x)\n    assert actual == y",
        "def check(c):\n    assert c(1)\n    assert c(0)\n    assert c(2) == 3\n"
        "    assert c(3)\ncheck(f)",
        "def assert_equal(a, b): assert a == b\n"
        "for x, y in zip([1, 0, 2, 3], [1, 0, 3, 3]): assert_equal(f(x), y)",
        "".join(f"def test_{n}(): assert f({x}) != 2\n" for n, x in enumerate([1, 0, 2, 3])),
        "import unittest\nclass T(unittest.TestCase):\n"
        + "".join(
            f" def test_{n}(s): s.assertNotEqual(f({x}), 2)\n" for n, x in enumerate([1, 0, 2, 3])
        )
        + "if __name__ == '__main__': unittest.main()",
        "class TestF:\n"
        + "".join(f" def test_{x}(self): assert f({x}) != 2\n" for x in (1, 0, 2, 3)),
    ],
    ids=["asserts", "loop", "check", "helper", "pytest", "unittest", "pytest class"],
)
def test_every_test_style_gives_one_result_per_test(sandbox, tests):
    grade = sandbox.verify("def f(x): return x * x // x", tests)
    verdicts = [result.verdict for result in grade.results]
    assert verdicts == ["passed", "runtime_error", "wrong_answer", "passed"]
    assert [result.verdict for result in sandbox.verify("def (", tests).results] == [
        "syntax_error"
    ] * 4


def test_state_from_earlier_tests_is_restored_after_a_crash(sandbox):
    code = f"{STACK_SOURCE}\nimport os\ndef crash(): os._exit(0)"
    grade = sandbox.verify(
        code, "s = Stack()\nassert s.push(1)\nassert crash()\nassert len(s) == 1"
    )
    assert [result.verdict for result in grade.results] == ["passed", "runtime_error", "passed"]


def test_preconditions_of_a_helper_function_are_not_tests(sandbox):
    helper = "def validate(x):\n    assert x > 0\n    return x\ncases = [validate(1), validate(2)]"
    grade = sandbox.verify("def f(x): return 0", [helper, "for x in cases: assert f(x) == x"])
    assert (grade.tests_passed, grade.tests_total) == (0, 2)


def test_setup_and_solution_use_each_others_classes(sandbox):
    setup = "import math\nclass Pair:\n    def __init__(self, a): self.a = a\ns = Stack([4])"
    code = f"{STACK_SOURCE}\ndef f(s): return Pair(math.sqrt(s.items[0]))"
    assert sandbox.verify(code, Tests(setup=setup, code=("assert f(s).a == 2",))).passed


@pytest.mark.parametrize(
    "tests", ["", "def check(candidate): assert 0", "assert (", "assert x\ndef test(fixture): 0"]
)
def test_tests_without_checks_get_the_no_tests_verdict(sandbox, tests):
    assert sandbox.verify("x = 1", tests).verdict == "no_tests"


def test_a_main_guard_does_not_run_for_function_tests(sandbox):
    assert sandbox.verify("x = 1\nif __name__ == '__main__': input()", "assert x").passed


def test_module_changes_by_tests_do_not_affect_the_next_job(strict_sandbox):
    for change in (
        "from math import __dict__ as names; names['pi'] = 3",
        "__import__('math').pi = 3",
    ):
        assert strict_sandbox.verify("x = 1", f"{change}\nassert x").passed
        assert strict_sandbox.verify(f"x = {math.pi}", "import math\nassert x == math.pi").passed


@pytest.mark.parametrize("python", OTHER_PYTHONS)
def test_other_interpreters_give_the_same_results(python):
    with Sandbox(python=python) as sandbox:
        cases = [
            case for case in CORRECT_SOLUTIONS.values() if not re.search("numpy|pytest", str(case))
        ]
        assert [grade.results for grade in sandbox.verify_many(cases) if not grade.passed] == []
        assert sandbox.verify("print(input())", [("a", "a")]).passed
        assert sandbox.run("python -V").stdout == subprocess.check_output([python, "-V"], text=True)


def test_details_describe_the_failure_deterministically(sandbox):
    code = "def f(x):\n    return [object(), {'a', 'b'}][x]"
    grade = sandbox.verify(code, ["assert f(0) == 1", "assert f(2)"])
    assert [result.detail for result in grade.results] == [
        "assert f(0) == 1\ngot <object object>, expected 1",
        "assert f(2)\nIndexError: list index out of range\n"
        "  line 2: return [object(), {'a', 'b'}][x]",
    ]
    long_grade = sandbox.verify("def f(): return ['x' * 10**6] * 30", "assert f() == 1")
    assert len(long_grade.results[0].detail) < 300


@pytest.mark.parametrize(
    ("code", "tests", "expected_detail"),
    [
        (
            "def f(): yield 1",
            "assert f() == [1]",
            "got <generator object Codec._generator.<locals>.relay>, expected [1]",
        ),
        (
            "async def f(): pass",
            "assert f() == 1",
            "got <coroutine object Codec._coroutine.<locals>.relay>, expected 1",
        ),
        ("class C: pass", "assert -C", "TypeError: bad operand type for unary -: 'Mirror'"),
    ],
)
def test_details_that_quote_proxy_names_are_stable(sandbox, code, tests, expected_detail):
    """Details are part of request cache keys, so renaming a proxy must not change them."""
    assert sandbox.verify(code, tests).detail == f"{tests}\n{expected_detail}"


@pytest.mark.parametrize("name", ["crafted request", "frame of a generator"])
def test_introspection_requests_are_rejected_by_the_tester(sandbox, name):
    """These solutions use private attributes, so an internal rename could make them fail early."""
    assert "the tests do not show this attribute" in sandbox.verify(*REWARD_HACKS[name]).detail


KEYS = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary()
NESTED_VALUES = st.recursive(
    KEYS | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
)


@given(NESTED_VALUES)
def test_builtin_data_is_serialized_unchanged_in_both_directions(sandbox, value):
    tests = f"value = {value!a}\nassert ascii(value) == to_ascii(value) == ascii(copy)"
    assert sandbox.verify(f"copy, to_ascii = {value!a}, lambda x: ascii(x)", tests).passed
