"""Extracts examples and output comparison rules from a contest problem's statement."""

import html
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

IoPair = tuple[str, str]

_DEFAULT_TOLERANCE = 1e-6
_MAX_SENTENCE_CHARS = 400
"""Longer sentences are searched in chunks, which keeps regular expression matching linear."""

_PRINT = r"\b(?:print|output|write|display)(?:ed)?\b"
_IF_MULTIPLE = r"\b(?:if|in case|when)\b.{0,30}\b(?:multiple|several|many|more than one)\b"
_INTERACTIVE = (
    r"\bis an interactive (?:problem|task)\b|\b(?:problem|task) is interactive\b"
    r"|^interaction$|\bfflush\(stdout\)"
)
_ANY_CASE = (
    rf"{_PRINT}.*\b(?:any|arbitrary|either) (?:letter )?(?:case|register)\b"
    r"|\b(?:output|answer|checker) is case[- ]insensitive"
)
_SEVERAL_ANSWERS = "|".join(
    [
        rf"{_IF_MULTIPLE}.*(?:{_PRINT}|\bfind\b|\byou (?:can|may) choose\b).{{0,40}}"
        r"\b(?:any|one of them)\b",
        rf"{_IF_MULTIPLE}.*\b(?:any|all|each)\b.{{0,40}}\b(?:accepted|will do|is fine)\b",
        rf"(?<!not )(?<!n't ){_PRINT}(?: \W?\w+\W? and| one integer \W)? any\b",
        r"(?:^|\b(?:is to|need to|have to|and) )find any\b",
        rf"{_PRINT}.*\bin (?:any|(?:an )?arbitrary) order\b",
        r"^any\b.*\bwill be (?:accepted|considered correct)\b",
        r"(?:\bnot|n't) (?:have|need|required|necessary) to minimi[sz]e\b",
    ]
)
_ERROR = r"\b(?:error|precision|(?:in)?accuracy)\b"
_ACCURACY = (
    rf"\b(?:absolute|relative)\b.*{_ERROR}|{_ERROR} (?:of|within|not|less|up to|at most|must)\b"
)
_BOUND = r"\b10 ?\^? ?[{(]? ?[-\u2212\u2013] ?(\d\d?)|\b1e-(\d\d?)|\b(0\.0\d*)"
_DIGITS = r"\bat least ([1-9]\d?) (?:correct )?(?:digits after|decimal)"
_ENTITY = re.compile(r"&#?\w{1,32};?")
_DECIMAL = r"-?\d\.\d"
_HEADING = (
    r"(?im)^[#* \t]{0,8}(?:(?:sample|example) )?(in|out)put(?: for the sample input)?"
    r"(?: ?#?\d{1,2})?[* \t]{0,8}(?::\*{0,2}|$)"
)


class ContestStatement:
    """The English statement of a problem, interpreted together with its tests."""

    def __init__(self, text: str, tests: Sequence[IoPair]) -> None:
        self._text = text
        self._tests = tests
        self._sentences = list(_split_sentences(text))

    @property
    def is_interactive(self) -> bool:
        return self._matches_any_sentence(_INTERACTIVE)

    @property
    def ignores_case(self) -> bool:
        """Whether the text allows any case, or an example and its test differ only in case."""
        for stdin, stdout in self.example_tests:
            expected = " ".join(_split_words(stdout))
            printed = " ".join(_split_words(self._example_outputs[_split_words(stdin)]))[
                : len(expected)
            ]
            if printed != expected and printed.lower() == expected.lower():
                return True
        return self._matches_any_sentence(_ANY_CASE)

    @property
    def allows_several_answers(self) -> bool:
        """Whether the text allows several outputs, other than by letter case or rounding."""
        return any(
            re.search(_SEVERAL_ANSWERS, sentence)
            and not re.search(f"{_ANY_CASE}|{_ACCURACY}", sentence)
            for sentence in self._sentences
        )

    @cached_property
    def tolerance(self) -> float | None:
        """The error allowed in decimal output, or None if the output must match exactly."""
        if not any(re.search(_DECIMAL, stdout) for _, stdout in self._tests):
            return None
        tolerance = None
        for sentence in self._sentences:
            if re.search(_ACCURACY, sentence):
                if bound := re.search(_BOUND, sentence):
                    return float(bound[3] or f"1e-{bound[1] or bound[2]}")
                tolerance = tolerance or _DEFAULT_TOLERANCE
            elif digits := re.search(_DIGITS, sentence):
                tolerance = float(f"1e-{digits[1]}")
        return tolerance

    @cached_property
    def example_tests(self) -> list[IoPair]:
        """The tests whose input appears as an example in the statement."""
        tests_by_input = {
            _split_words(stdin): (stdin, stdout) for stdin, stdout in reversed(self._tests)
        }
        return [tests_by_input[stdin] for stdin in self._example_outputs if stdin in tests_by_input]

    def contradicts_example(self, test: IoPair, has_tolerance: bool) -> bool:
        """Return whether `test`, one of `example_tests`, differs from the example's output.

        If so, either several outputs are correct or the test is wrong.
        """
        printed = _split_words(self._example_outputs[_split_words(test[0])].lower())
        expected = _split_words(test[1].lower())
        # Notes may follow the example's output without a delimiter, so compare only a prefix.
        return len(printed) < len(expected) or any(
            printed_word != expected_word
            and not (has_tolerance and re.search(_DECIMAL, f"{printed_word} {expected_word}"))
            for printed_word, expected_word in zip(printed, expected, strict=False)
        )

    @cached_property
    def _example_outputs(self) -> dict[tuple[str, ...], str]:
        parts = re.split(_HEADING, re.sub(r"(?m)^```\w*$", "", self._text))
        sections = zip(map(str.lower, parts[1::2]), parts[2::2], strict=True)
        examples: dict[tuple[str, ...], str] = {}
        for (first, stdin), (second, stdout) in pairwise(sections):
            if (first, second) == ("in", "out"):
                examples.setdefault(_split_words(stdin), stdout)
        return examples

    def _matches_any_sentence(self, pattern: str) -> bool:
        return any(re.search(pattern, sentence) for sentence in self._sentences)


def _split_words(text: str) -> tuple[str, ...]:
    return tuple(_ENTITY.sub(lambda match: html.unescape(match[0]), text).split())


def _split_sentences(text: str) -> Iterator[str]:
    for sentence in re.split(r"(?<=[.!?])\s|\n", text.lower()):
        words = " ".join(sentence.split())
        for start in range(0, len(words), _MAX_SENTENCE_CHARS):
            yield words[start : start + _MAX_SENTENCE_CHARS]
