import json
from collections import Counter

import pytest

from si2ca.core.tasks.repository.baseline import Baseline
from si2ca.core.tasks.repository.log_parser import parse_log
from si2ca.core.tasks.repository.results import SuiteResult


def parse_suite_result(log):
    return SuiteResult.from_outcomes(parse_log(log))


@pytest.mark.parametrize(
    "name", ["getmoto__moto.694ce1f4.pr_7331", "pandas-dev__pandas.95280573.pr_53652"]
)
def test_a_log_parses_to_its_published_report(shared_data, name):
    directory = shared_data / "swe" / "logs" / name
    published = json.loads((directory / "report.json").read_text())
    suite_result = parse_suite_result((directory / "test_output.txt").read_text())
    tests = []
    for status in published["tests_status"].values():
        listed = status["success"] + status["failure"]
        assert [test for test in listed if test in suite_result.passed_tests] == status["success"]
        tests += listed
    assert Baseline().grade_result(suite_result, tests, []).passed == published["resolved"]


@pytest.mark.parametrize(
    ("name", "expected_counts"),
    [
        ("django_output_1.txt", {"passed": 28, "runtime_error": 2}),
        ("django_output_2.txt", {"passed": 155, "wrong_answer": 2}),
        ("sympy_output_1.txt", {"passed": 112, "wrong_answer": 1, "runtime_error": 3}),
        ("syntax_error.txt", {}),
    ],
)
def test_a_log_parses_to_the_totals_that_its_runner_printed(shared_data, name, expected_counts):
    results = parse_suite_result((shared_data / "swe" / "logs" / name).read_text()).results
    # Django's tests are also listed by their docstrings.
    named_results = (result for test, result in results.items() if test.startswith("test_"))
    assert Counter(result.verdict for result in named_results) == expected_counts


def test_docstring_identifies_its_test_and_a_failure_is_final():
    suite_result = parse_suite_result(
        "test_a (m.T)\nAdds up. ... noise\nok\n"
        "test_b (m.T) ... FAIL\ntest_b (m.T) ... ok\n"
        "test_c (m.T) ... test_d (m.T) ... skipped 'why'\n"
        "\x1b[32mPASSED\x1b[0m t.py::x[a b]\nFAILED t.py::y - PASSED\n"
    )
    assert suite_result.passed_tests == {"test_a (m.T)", "Adds up.", "t.py::x[a b]"}


@pytest.mark.parametrize("result_id", ["test_a (m.T)", "test_a (m.T.test_a)"])
def test_unittest_ids_match_across_python_versions(result_id):
    suite_result = SuiteResult.from_outcomes([(result_id, "passed")])
    assert suite_result.find_matches(["test_a (m.T)", "test_a (m.T.test_a)"]) == [[result_id]] * 2


def test_truncated_id_passes_only_if_all_matching_tests_pass():
    outcomes = {"t::a[x 1]": "passed", "t::a[x 2]": "failed", "t::a[y 1]": "passed"}
    grade = Baseline().grade_result(
        SuiteResult.from_outcomes(outcomes.items()), ["t::a[x", "t::a[y", "t::a[", "t::a"], []
    )
    assert [result.verdict == "passed" for result in grade.results] == [False, True, False, False]
