"""Decides whether a stored episode can be reused, needs only a new grade, or must run again."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from si2ca.core.interfaces.episode import Arm, Episode, Outcome
from si2ca.core.interfaces.task import Task
from si2ca.core.rollout.turn_faults import find_turn_fault, has_unchosen_action
from si2ca.core.store import Store
from si2ca.core.values import compute_hash

GRADER_VERSION = 3
"""Increment this when a change can alter a grade. A resumed run then regrades its submissions."""

_ARM_REVISIONS_KEY = "arm_revisions"
_EMPTY_REPLIES_KEY = "empty_replies_deleted"
_EMPTY_REPLY_PREFIX = '{"message":{"role":"assistant"},"usage"'


def delete_empty_replies_once(store: Store) -> None:
    """Delete the empty replies that version 0.1 cached when an endpoint returned null content."""
    if not store.get_metadata(_EMPTY_REPLIES_KEY):
        store.delete_records(_EMPTY_REPLY_PREFIX)
        store.put_metadata(_EMPTY_REPLIES_KEY, True)


def needs_new_rollout(episode: Episode) -> bool:
    """Return whether an earlier version may have recorded a wrong turn in `episode`."""
    return any(
        has_unchosen_action(turn) or find_turn_fault(turn) == "empty_turn" for turn in episode.turns
    )


def compute_rollout_hash(rollout_digest: str, arm_revision: str) -> str:
    """Hash everything that determines a rollout, other than its arm and seed."""
    return compute_hash(rollout_digest, arm_revision)


def record_arm_revision(store: Store, arm: Arm, arm_revision: str) -> None:
    """Record the current revision of an arm, which makes its other episodes outdated."""
    revisions = store.get_metadata(_ARM_REVISIONS_KEY) or {}
    if revisions.get(arm.digest) != arm_revision:
        store.put_metadata(_ARM_REVISIONS_KEY, revisions | {arm.digest: arm_revision})


def find_outdated_outcomes(store: Store, outcomes: Iterable[Outcome]) -> set[tuple[str, str, int]]:
    """Find the episodes whose model, task or tests changed, and that were not rerun or regraded.

    Returns:
        The arm digest, task id and seed of each such episode.
    """
    revisions = store.get_metadata(_ARM_REVISIONS_KEY) or {}
    keys = set()
    for outcome in outcomes:
        if revision := revisions.get(outcome.arm.digest):
            task_digest = store.get_task_digest(outcome.task_id) or ""
            rollout_digest = store.get_record(get_rollout_digest_key(task_digest)) or task_digest
            _, stored_hash = store.get_outcome(outcome.arm, outcome.task_id, outcome.seed)
            rollout_hash = compute_rollout_hash(rollout_digest, revision)
            # Version 0.1 stored only `rollout_hash`. `export` warns about those grades instead.
            if stored_hash not in (rollout_hash, compute_inputs_hash(rollout_hash, task_digest)):
                keys.add((outcome.arm.digest, outcome.task_id, outcome.seed))
    return keys


def compute_grading_hash(task_digest: str, *values: str) -> str:
    """Hash everything that determines the grades of a task, together with `values`."""
    return compute_hash(task_digest, GRADER_VERSION, *values)


def compute_inputs_hash(rollout_hash: str, task_digest: str) -> str:
    """Return the `inputs_hash` of an episode whose rollout and grade are up to date."""
    return f"{rollout_hash}/{compute_grading_hash(task_digest)}"


def get_rollout_digest_key(task_digest: str) -> str:
    """Return the key of the record that links a task to an earlier version of itself."""
    return f"{task_digest}/rollout_digest"


def resolve_rollout_digest(store: Store, task: Task) -> str:
    """Return the task digest under which the episodes and observations of `task` are stored.

    If `task` differs from its stored version only in `Task.grading_fields`, the policy would act
    the same, so the two versions are linked and share their rollouts.
    """
    key = get_rollout_digest_key(task.digest)
    if linked_digest := store.get_record(key):
        return linked_digest
    stored_digest = store.get_task_digest(task.id)
    if stored_digest is None or stored_digest == task.digest:
        return task.digest
    fields = task.model_dump(mode="json", exclude={"flag", *task.grading_fields})
    if not _have_equal_shared_fields(task, fields, store.get_task(task.id)):
        return task.digest
    linked_digest = store.get_record(get_rollout_digest_key(stored_digest)) or stored_digest
    store.put_records({key: linked_digest})
    return linked_digest


def _have_equal_shared_fields(value: Any, dumped: Any, stored: Any) -> bool:
    """Compare the dump of `value` with a stored dump, ignoring model fields that only one has."""
    if not (isinstance(value, BaseModel) and isinstance(stored, dict)):
        return bool(dumped == stored)
    return all(
        _have_equal_shared_fields(getattr(value, name, None), dumped[name], stored[name])
        for name in stored.keys() & dumped
    )
