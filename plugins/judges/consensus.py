"""The `consensus` judge: dual execution agreement on tests that the model writes.

The idea is CodeT's (Chen et al., 2022, arXiv:2207.10397). Here, candidates also agree on a test
that both fail with the same output, since the expected value in a generated test may be wrong.
The similarity of their text decides where the tests do not.
"""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from itertools import islice

from pydantic import Field

from si2ca._plugins.judges.generated_tests import extract_assertions, extract_io_pairs
from si2ca._plugins.judges.similarity import compute_mean_similarities
from si2ca.core.concurrency import gather_or_cancel
from si2ca.core.events import emit_event
from si2ca.core.grading import TestResult, Tests
from si2ca.core.interfaces.environment import Action, Environment
from si2ca.core.interfaces.judge import Case, Judge, Score
from si2ca.core.interfaces.model import Message, Request
from si2ca.core.text.templates import render_prompt

_TESTS_PER_REPLY = 5
_REPLIES_PER_REQUEST = 4
_EARLY_STOPPING_PASS_RATE = 0.2
"""Low, because the expected values in many generated tests are wrong."""
_MIN_REPLY_TOKENS = 512
_AGREEMENT_EXPONENT = 8
"""Large, so that only candidates that behave almost identically support each other."""
_PASS_RATE_SMOOTHING = 0.02
"""Lets agreement decide among candidates that pass no generated test."""
_AGREEMENT_SMOOTHING = 1e-5
"""Lets similarity decide among candidates that complete no generated test."""
_PUBLIC_EXAMPLE_BONUS = 2
"""Exceeds every agreement score, because a public example is known to be right."""


class ConsensusJudge(Judge):
    """Run the candidates on tests that the model writes once per task, and score by agreement."""

    samples: int = Field(32, ge=1, le=64, description="Maximum replies with tests per task.")
    min_tests: int = Field(
        30, ge=1, description="Request no more replies once they contain this many tests."
    )

    async def score(self, case: Case) -> Sequence[Score | None]:
        actions = [action for _, action in case.candidates]
        example_grades = await gather_or_cancel(map(case.try_examples, actions))
        bonuses = [_PUBLIC_EXAMPLE_BONUS * bool(grade) for grade in example_grades]
        if sum(map(bool, bonuses)) == 1:  # The examples decide, so no tests are needed.
            return [Score(value=bonus) for bonus in bonuses]
        similarities = compute_mean_similarities(case)
        counts: Counter[object] = Counter()
        results: list[list[TestResult | None]] = [[] for _ in actions]
        async for found_tests in self._generate_tests(case):
            new_tests = [test for test in dict.fromkeys(found_tests) if test not in counts]
            counts.update(found_tests)
            new_results = await gather_or_cancel(_run_tests(case, a, new_tests) for a in actions)
            results = [old + new for old, new in zip(results, new_results, strict=True)]
            weights = list(counts.values())
            agreements = _compute_agreement_scores(results, weights, case.vote_counts)
            values = [
                bonus + similarity * (agreement + _AGREEMENT_SMOOTHING)
                for bonus, similarity, agreement in zip(
                    bonuses, similarities, agreements, strict=True
                )
            ]
            pass_rate = _compute_pass_rate(results[values.index(max(values))], weights)
            is_confirmed = case.early_stopping and pass_rate >= _EARLY_STOPPING_PASS_RATE
            if is_confirmed or counts.total() >= self.min_tests:
                break
        if not counts:
            message = f"consensus: the model wrote no usable test for task {case.request.task_id}"
            emit_event("judge_unavailable", message=f"{message}, so text similarity decided")
            values = [sum(terms) for terms in zip(bonuses, similarities, strict=True)]
        return [Score(value=value) for value in values]

    def check_environment(self, environment: Environment | None) -> str | None:
        if environment is not None and environment.supports_tests:
            return None
        return "it needs code tasks, in mode answer or repair"

    async def _generate_tests(self, case: Case) -> AsyncIterator[list[object]]:
        """Yield the tests of each batch of replies that has any, once per reply with that test."""
        prompt = render_prompt(
            __package__,
            "write_tests",
            instruction=case.instruction,
            stdin=case.reads_stdin,
            count=_TESTS_PER_REPLY,
        )
        # The request omits the seed and the history, so all episodes of a task share its replies.
        request = Request(
            messages=(Message(role="user", content=prompt),),
            max_tokens=max(case.request.max_tokens, _MIN_REPLY_TOKENS),
            **case.request.model_dump(include={"temperature", "top_p", "top_k", "task_id"}),
        )
        extract_tests = extract_io_pairs if case.reads_stdin else extract_assertions
        max_replies = case.samples or self.samples
        for start in range(0, max_replies, _REPLIES_PER_REQUEST):
            indices = range(start, min(start + _REPLIES_PER_REQUEST, max_replies))
            tests: list[object] = []
            for reply in await case.model.draw(request, indices):
                found_tests = extract_tests(reply.message.separate_reasoning().content)
                tests += islice(dict.fromkeys(found_tests), _TESTS_PER_REPLY)
            if tests:
                yield tests


async def _run_tests(
    case: Case, action: Action, tests: Sequence[object]
) -> list[TestResult | None]:
    """Return the result of each test, or None where the solution gave no answer."""
    suite = Tests.model_validate({"io" if case.reads_stdin else "code": tuple(tests)})
    grade = await case.try_tests(action, suite) if tests else None
    # A grade has a single result if the solution could not be run at all.
    if grade is None or grade.tests_total != len(tests):
        return [None] * len(tests)
    return [result if _has_answer(result) else None for result in grade.results]


def _has_answer(result: TestResult) -> bool:
    # Otherwise, unfinished functions would support each other by all returning None.
    is_wrong_value = result.verdict == "wrong_answer" and "got None," not in result.detail
    return is_wrong_value or result.verdict == "passed"


def _compute_pass_rate(results: Sequence[TestResult | None], weights: Sequence[int]) -> float:
    weighted_results = zip(weights, results, strict=True)
    passed_weight = sum(w for w, r in weighted_results if r is not None and r.verdict == "passed")
    return passed_weight / sum(weights)


def _compute_agreement_scores(
    results_by_candidate: Sequence[Sequence[TestResult | None]],
    weights: Sequence[int],
    vote_counts: Sequence[int],
) -> list[float]:
    """Return each candidate's pass rate, times the fraction of samples that behave like it."""

    def compute_agreement(
        first: Sequence[TestResult | None], second: Sequence[TestResult | None]
    ) -> float:
        agreeing_weight = sum(
            weight
            for weight, left, right in zip(weights, first, second, strict=True)
            if left is not None and left == right
        )
        return agreeing_weight / sum(weights)

    scores = []
    for results in results_by_candidate:
        support = sum(
            count * compute_agreement(results, other_results) ** _AGREEMENT_EXPONENT
            for count, other_results in zip(vote_counts, results_by_candidate, strict=True)
        )
        pass_rate = _compute_pass_rate(results, weights) + _PASS_RATE_SMOOTHING
        scores.append(pass_rate * support / sum(vote_counts))
    return scores
