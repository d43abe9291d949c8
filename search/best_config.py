"""Writes `best.toml`, which `si2ca curate --config` reads."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

from si2ca._search.options import SearchOptions
from si2ca._search.results import SearchSummary
from si2ca.core.files.writing import write_atomically
from si2ca.core.interfaces.plugin import parse_spec
from si2ca.core.interfaces.task import TaskSource
from si2ca.core.runs.run import SPEC_OPTIONS, Run
from si2ca.core.text.redaction import redact_secrets

FILE_NAME = "best.toml"

_COPIED_SETTINGS = (
    *("model", "judge_model", "executor", "mode", "max_turns", "tool_calls", "command_timeout"),
    *("temperature", "top_p", "top_k", "max_tokens"),
)
_COST_WEIGHT_OPTIONS = {"cached_weight", "generated_weight"}
# Anything other than a host and short path segments may be a credential.
_NON_SECRET_URL = re.compile(r"https?://[\w.\[\]:-]+(/[\w.-]{0,19})*")
_NON_SECRET_VALUE = re.compile(r"[\d.]{1,7}|true|false", re.IGNORECASE)


def write_best_config(summary: SearchSummary, run: Run, options: SearchOptions) -> tuple[Path, str]:
    """Write the selected strategy and the settings under which it was measured.

    Returns:
        The path of the file, and the `si2ca curate` command line that applies it to all tasks.
    """
    import tomli_w

    path, stored_settings = run.store.directory / FILE_NAME, run.store.get_metadata("settings")
    tasks_spec = run.plugins.registry.get_spec(TaskSource, run.tasks.source)
    command = ["si2ca", "curate", tasks_spec, "--config", str(path)]
    settings: dict[str, Any] = {"strategy": summary.strategy, "judge": summary.judge}
    if options.objective == "yield":
        settings["attempts"] = summary.attempts
    settings |= options.model_dump(include=_COST_WEIGHT_OPTIONS, exclude_defaults=True)
    for name in _COPIED_SETTINGS:
        if stored_settings.get(name) is not None:
            settings[name] = stored_settings[name]
    for name, base in SPEC_OPTIONS.items():
        if name in settings:
            plugin = run.plugins.get_instance(base, settings[name])
            settings[name] = run.plugins.spec_names.get_absolute_spec(base, plugin)
    endpoints = {"api_base": options.api_base, "judge_api_base": options.judge_api_base}
    for name, endpoint_name in zip(("model", "judge_model"), endpoints, strict=True):
        if name in settings:
            # The store omits operational options, because one may contain a secret. Restore
            # those whose value is a number, a boolean or the name of an environment variable.
            _, requested_options = parse_spec(getattr(options, name))
            _, stored_options = parse_spec(settings[name])
            endpoints[endpoint_name] = requested_options.pop("api_base", endpoints[endpoint_name])
            for key, value in requested_options.items():
                is_non_secret = _NON_SECRET_VALUE.fullmatch(value) or value in os.environ
                if key not in stored_options and is_non_secret:
                    settings[name] += f",{key}={value}"
    for name, urls in endpoints.items():
        if not urls:
            continue
        if redact_secrets(urls) == urls and all(map(_NON_SECRET_URL.fullmatch, urls.split())):
            settings[name] = urls
        else:
            command += [f"--{name.replace('_', '-')}", "URL"]
    if options.system_prompt:
        settings["system_prompt"] = str(options.system_prompt.expanduser().resolve())
    if options.plugin:
        settings["plugin"] = [str(file.expanduser().resolve()) for file in options.plugin]
    header = f"# Written by si2ca search. Best candidate versus standard: {summary.verdict}.\n"
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(header + tomli_w.dumps(settings), "utf-8")
    return path, shlex.join(command)
