"""Detects tasks that are variants of the same problem, and groups them for dataset splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from si2ca.core.interfaces.task import Task
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.values import compute_hash

T = TypeVar("T")

_MBPP_ID = re.compile(r"(?:mbpp[_/-]?)?0*([1-9]\d*|0)(?:_[a-z])?")
_CODEFORCES_ID = re.compile(r"(?:cc_)?(\d+_[a-z]\d?)\..*")
_CODE = re.compile(r"^```.*?(?:^```|\Z)|^assert [^\n]*", re.MULTILINE | re.DOTALL)

_MIN_FINGERPRINT_WORDS = 6
# A sentence is boilerplate if it occurs in at least this fraction and this number of problems.
_BOILERPLATE_FRACTION = 0.02
_BOILERPLATE_COUNT = 3


class _Fingerprint(NamedTuple):
    """A value that two tasks have in common only if they are variants of one problem."""

    kind: str
    value: str


def get_problem_id(task_id: str) -> str:
    """Return the problem id of a task id: `601` for `mbpp601_a`, `MBPP/601` and `601`."""
    name = task_id.strip().lower().removesuffix("_bugfix")
    match = _MBPP_ID.fullmatch(name) or _CODEFORCES_ID.fullmatch(name)
    return match[1] if match else name.removeprefix("cc_")


def shuffle_by_problem(
    items: Iterable[T], key: Callable[[T], str], seed: int, salt: str | None = None
) -> dict[str, list[T]]:
    """Group items by problem, and order the problems pseudorandomly.

    Every dataset split takes whole groups from one end of this order, so the variants of a problem
    are never separated. Problems are sorted by a hash of their id, so their relative order depends
    neither on the input order nor on which other problems are present.

    Args:
        items: The tasks, task ids or training examples to group.
        key: Returns the problem id of an item.
        seed: Selects the order.
        salt: Makes the order independent of that of another split with the same `seed`.

    Returns:
        The items of each problem in input order, keyed by problem id in shuffled order.
    """
    groups: dict[str, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    hash_prefix = (seed,) if salt is None else (salt, seed)
    return dict(sorted(groups.items(), key=lambda group: compute_hash(*hash_prefix, group[0])))


def find_duplicate_tasks(tasks: Iterable[Task], heldout: Iterable[Task]) -> dict[str, str]:
    """Find the tasks that have the problem id, the text or the test code of a held-out task.

    Args:
        tasks: The tasks to check.
        heldout: The tasks to compare them with.

    Returns:
        For the id of each duplicate in `tasks`, a description such as `same text as mbpp601_a`.
    """
    heldout_ids = {
        fingerprint: task_id
        for task_id, fingerprints in _compute_fingerprints(heldout)
        for fingerprint in fingerprints
    }
    duplicates = {}
    for task_id, fingerprints in _compute_fingerprints(tasks):
        if match := next(filter(heldout_ids.__contains__, fingerprints), None):
            duplicates[task_id] = f"same {match.kind} as {heldout_ids[match]}"
    return duplicates


def _compute_fingerprints(tasks: Iterable[Task]) -> Iterator[tuple[str, list[_Fingerprint]]]:
    """Yield the id and the fingerprints of each task."""
    entries = []
    sentences_by_problem: dict[str, set[int]] = defaultdict(set)
    for task in tasks:
        problem_id = get_problem_id(task.id)
        fingerprints = [
            _Fingerprint("id", problem_id),
            _Fingerprint("text", compute_hash(*task.instruction.lower().split())),
        ]
        sentences = []
        if isinstance(task, CodeTask):
            sentences = _hash_sentences(_CODE.sub("", task.instruction))
            # Only test code is distinctive: unrelated stdin tasks may have the same small test.
            if task.tests.code:
                fingerprints.append(_Fingerprint("tests", compute_hash(*task.tests.code)))
        sentences_by_problem[problem_id].update(sentence for sentence, _ in sentences)
        entries.append((task.id, fingerprints, sentences))
    problem_counts = Counter(
        sentence for hashes in sentences_by_problem.values() for sentence in hashes
    )
    threshold = max(_BOILERPLATE_COUNT, _BOILERPLATE_FRACTION * len(sentences_by_problem))
    for task_id, fingerprints, sentences in entries:
        # Each dataset adds different boilerplate to its problems, so it must not be compared.
        distinctive = [
            (sentence, word_count)
            for sentence, word_count in sentences
            if problem_counts[sentence] < threshold
        ]
        if sum(word_count for _, word_count in distinctive) >= _MIN_FINGERPRINT_WORDS:
            fingerprints.append(_Fingerprint("text", compute_hash(*distinctive)))
        yield task_id, fingerprints


def _hash_sentences(text: str) -> list[tuple[int, int]]:
    """Return each sentence's hash and word count, ignoring case, spacing and punctuation."""
    sentences = (re.findall(r"\w+", sentence) for sentence in re.split(r"[.:]\s|\n", text.lower()))
    return [(hash(tuple(words)), len(words)) for words in sentences if words]
