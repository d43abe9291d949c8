"""A helper process that removes containers and snapshots after the process that owns them exits.

A running container stops when its stdin closes. The reaper handles the remaining cases: a container
that was created but not started, and one whose stdin is held open by a fork of the owner process.
"""

import os
import select
import sys
import time
from contextlib import suppress
from typing import Any


def reap_containers(owner_pid: int, label: str) -> None:
    """Wait for the parent process `owner_pid` to exit, then remove the containers with `label`."""
    while os.getppid() == owner_pid and not select.select([sys.stdin], [], [], 1)[0]:
        pass

    import docker

    api: Any = docker.from_env().api  # the SDK's stubs leave much of it untyped
    # Repeat, because the engine may still be processing the owner's last request.
    for delay_seconds in (0, 1, 4):
        time.sleep(delay_seconds)
        for container in api.containers(all=True, quiet=True, filters={"label": label}):
            with suppress(docker.errors.APIError):
                api.remove_container(container["Id"], v=True, force=True)
        with suppress(docker.errors.APIError):
            api.prune_images(filters={"label": label})


if __name__ == "__main__":
    reap_containers(int(sys.argv[1]), sys.argv[2])
