"""Stops a run from reusing or mixing the results of different models that share a name."""

import asyncio
import os
from collections import defaultdict

from si2ca.core.errors import BadInput, InfrastructureError
from si2ca.core.events import emit_event
from si2ca.core.interfaces.episode import Arm
from si2ca.core.interfaces.fingerprint import (
    WEIGHTS_KEY,
    Fingerprint,
    fingerprint_weights,
    format_fingerprint,
)
from si2ca.core.interfaces.model import Model
from si2ca.core.runs.run_plugins import RunPlugins
from si2ca.core.store import Store

_METADATA_KEY = "model_fingerprints"


class ModelChangeDetector:
    """Records each model's fingerprint in the run, and compares it with the current one.

    Args:
        store: The run's store.
        plugins: The run's plugins.
        assume_same_model: Whether to record a changed fingerprint instead of rejecting it.
    """

    def __init__(self, store: Store, plugins: RunPlugins, assume_same_model: bool) -> None:
        self._store = store
        self._plugins = plugins
        self._assume_same_model = assume_same_model
        self._fingerprints: dict[str, Fingerprint] = store.get_metadata(_METADATA_KEY) or {}
        self._locks: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._errors: dict[int, InfrastructureError | None] = {}
        """The result of each model's last check, by the `id` of the model."""

    async def check_arm(self, arm: Arm, *, retry: bool) -> InfrastructureError | None:
        """Check the arm's policy and judge model, once per run if that succeeds.

        Args:
            arm: The arm whose results are about to be reused or generated.
            retry: Whether to check a model again that could not be reached earlier.

        Returns:
            The error that prevented a check, or None. After an error, no sample may be generated.

        Raises:
            BadInput: A model's fingerprint differs from the recorded one.
        """
        policy = self._plugins.get_model(arm.model)
        error = await self._check_model(arm.model, policy, retry)
        judge_model = self._plugins.get_judge_model(arm.model)
        if error or judge_model is policy:
            return error
        name = f"judge model {self._plugins.spec_names.get_stored_spec(Model, judge_model)}"
        # A strategy that never branches needs no judge, so an unreachable new one is no error.
        is_recorded = name in self._fingerprints
        error = await self._check_model(name, judge_model, retry and is_recorded)
        return error if is_recorded else None

    async def _check_model(
        self, name: str, model: Model, retry: bool
    ) -> InfrastructureError | None:
        key = id(model)
        previous_error = self._errors.get(key)
        async with self._locks[key]:
            # Episodes that waited for the lock share the result of the check that held it.
            should_retry = retry and previous_error and self._errors[key] is previous_error
            if key not in self._errors or should_retry:
                try:
                    with self._plugins.wrap_plugin_errors():
                        fingerprint = await model.fetch_fingerprint()
                except InfrastructureError as error:
                    if key not in self._errors and name in self._fingerprints:
                        message = f"cannot check that {name} is unchanged: {error}"
                        emit_event("model_unverified", message=message)
                    self._errors[key] = None if self._assume_same_model else error
                else:
                    # A server's checkpoint may be on this machine or on a shared file system.
                    paths = filter(os.path.isabs, dict.fromkeys(fingerprint.values()))
                    weights = await asyncio.to_thread(fingerprint_weights, paths)
                    self._compare_and_record(name, fingerprint | weights)
                    self._errors[key] = None
            return self._errors[key]

    def _compare_and_record(self, name: str, fingerprint: Fingerprint) -> None:
        recorded = self._fingerprints.get(name, {})
        # Weights that only one of the two checks could read are no evidence of a change.
        weights = {WEIGHTS_KEY: recorded.get(WEIGHTS_KEY) or fingerprint.get(WEIGHTS_KEY, "")}
        is_changed = weights | fingerprint != weights | recorded
        if not is_changed and fingerprint.keys() <= recorded.keys():
            return
        if recorded and is_changed and not self._assume_same_model:
            raise BadInput(
                f"{self._store.directory}: {name} has changed: this run used "
                f"{format_fingerprint(recorded)}, and it now has "
                f"{format_fingerprint(fingerprint)}; restore the first model to resume, choose "
                "another --out for the new one, or pass --assume-same-model if both are the same"
            )
        self._fingerprints[name] = fingerprint
        self._store.put_metadata(_METADATA_KEY, self._fingerprints)
