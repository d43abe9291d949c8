"""Extracts the test command from the `eval_script` column of SWE-bench.

The script cannot run as it is: it needs the git history, which the workspace omits, and a network.
"""

import re
from typing import NamedTuple

_HERE_DOCUMENT = re.compile(r"^.*<<\s*'?(\w+)'?\n(?s:.*?)^\1$", re.MULTILINE)
_TEST_MARKER = re.compile(r"^: '>>>>> (?:Start|End) Test Output'$", re.MULTILINE)
# The grader does these steps itself, and the image already has the project installed.
_REDUNDANT_STEP = re.compile(
    r"(?:#|set |git |cd /testbed$|python setup\.py (?:install|develop)$).*"
    r"|(?:python -m )?pip install(?: -\S+)* \.(?:\[\S+\])?(?: -\S+)*"
)
_DOWNLOAD_STEP = re.compile(r"\b(?:(?:pip|conda|apt|apt-get) install|curl|wget)\b")
_COMMAND_REPLACEMENTS = {
    # tox would remove the guard from the environment. With --current-env it only calls pytest.
    r"^tox --current-env .*? -- ": "python -m pytest ",
    # `python -m` imports the working tree, even if the image has a copy of the project installed.
    r"^pytest\b": "python -m pytest",
    r"^\./tests/runtests\.py": "python tests/runtests.py",
    r"(?<!\S)bin/test\b": "python bin/test --no-subprocess",
}


class EvalScript(NamedTuple):
    """The parts of an evaluation script that the grader runs."""

    command: str
    needs_network: bool


def parse_eval_script(script: str, uses_image: bool) -> EvalScript | None:
    """Return the setup steps and the test command, or None if `script` does not mark the tests.

    Args:
        script: The row's `eval_script`.
        uses_image: If false, the only setup steps that are retained are variable assignments.
    """
    sections = _TEST_MARKER.split(_HERE_DOCUMENT.sub("", script.replace("\r\n", "\n")))
    if len(sections) != 3:
        return None
    steps = [
        line
        for line in dict.fromkeys(map(str.strip, sections[0].splitlines()))
        if line and not _REDUNDANT_STEP.fullmatch(line)
        if uses_image or line.startswith("export ")
    ]
    command = sections[1].strip()
    for pattern, replacement in _COMMAND_REPLACEMENTS.items():
        command = re.sub(pattern, replacement, command)
    return EvalScript("\n".join([*steps, command]), any(map(_DOWNLOAD_STEP.search, steps)))
