"""Builds images from Dockerfiles, through the engine's classic builder."""

import io
import posixpath
import re
from collections import deque
from time import monotonic
from typing import Any

from docker.errors import APIError
from docker.utils.build import PatternMatcher

from si2ca.core.files.archives import read_archive, write_archive
from si2ca.core.interfaces.container import ImageBuild, ImageBuildError
from si2ca.core.text.redaction import redact_secrets

BUILT_REPOSITORY = "si2ca-built"
_LOG_TAIL_CHARS = 600
_COLOR_CODE = re.compile(r"\x1b\[\d*m")


def build_image(api: Any, build: ImageBuild) -> str:
    """Build an image with the SDK client `api`, and return its name. This call blocks.

    Raises:
        ImageBuildError: The build failed or timed out.
    """
    name, deadline = f"{BUILT_REPOSITORY}:{build.context_hash}", monotonic() + build.timeout
    log_tail: deque[str] = deque(maxlen=_LOG_TAIL_CHARS)
    try:
        for progress in api.build(
            fileobj=io.BytesIO(_apply_dockerignore(build.load_context())),
            custom_context=True,
            tag=name,
            network_mode=None if build.has_network else "none",
            forcerm=True,
            rm=True,
            timeout=build.timeout,
            decode=True,
            use_config_proxy=False,
        ):
            log_tail.extend(progress.get("stream") or progress.get("error") or "")
            if "error" in progress or monotonic() > deadline:
                break
        else:
            return name
    except APIError as error:
        log_tail.extend(str(error.explanation))
    except Exception:  # A read timeout has a different class in each HTTP library.
        if monotonic() <= deadline:
            raise
    reason = f"exceeded its timeout of {build.timeout:g} s" if monotonic() > deadline else "failed"
    log = " ".join(_COLOR_CODE.sub("", "".join(log_tail)).split())
    raise ImageBuildError(redact_secrets(f"the image build {reason}: {log}"))


def _apply_dockerignore(context: bytes) -> bytes:
    members = list(read_archive(context))
    rules = next((item.content for item in members if item.header.name == ".dockerignore"), None)
    if rules is None:
        return context
    lines = map(str.strip, rules.decode("utf-8-sig", "replace").splitlines())
    patterns = [line for line in lines if line and not line.startswith("#")]
    matcher: Any = PatternMatcher([*patterns, "!Dockerfile"])
    # The matcher does not apply a `**` pattern to the contents of a directory that it matches.
    ignored_names: set[str] = set()
    exceptions = [pattern for pattern in matcher.patterns if pattern.exclusion]
    for header, _ in members:
        if matcher.matches(header.name) or (
            posixpath.dirname(header.name) in ignored_names
            and not any(pattern.match(header.name) for pattern in exceptions)
        ):
            ignored_names.add(header.name)
    return write_archive(item for item in members if item.header.name not in ignored_names)
