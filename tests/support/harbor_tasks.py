"""Model-written tasks in Harbor's format, on the image si2ca-test:python, that need no network."""

import asyncio
from typing import NamedTuple

from si2ca._plugins.executors.docker import DockerExecutor
from si2ca._plugins.tasks.harbor import Harbor
from si2ca.core.interfaces.lifecycle import closing

IMAGE = "si2ca-test:python"
NAMED_IMAGE = f'[environment]\ndocker_image = "{IMAGE}"\nworkdir = "/tmp"\n'
DOCKERFILE = f"FROM {IMAGE}\nWORKDIR /app\n"


def make_test_script(condition):
    """A test.sh whose reward is 1 if the shell command `condition` succeeds, and 0 otherwise."""
    return f"#!/bin/bash\nif {condition}\nthen echo 1; else echo 0; fi >/logs/verifier/reward.txt\n"


def write_task(directory, files):
    """Write a task whose missing files are those of a task that asks for a file named `done`."""
    defaults = {
        "instruction.md": "Create a file named done.\n",
        "task.toml": "" if "environment/Dockerfile" in files else NAMED_IMAGE,
        "tests/test.sh": make_test_script("test -e done"),
        "solution/solve.sh": "#!/bin/bash\ntouch done\n",
    }
    (directory / "environment").mkdir(parents=True, exist_ok=True)
    for name, content in (defaults | files).items():
        if content is not None:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content.encode())
    return directory


def grade_scripts(directory, files, *scripts, **options):
    """Grade each script as a solution. None stands for the reference."""
    (task,) = Harbor(path=write_task(directory, files), **options).tasks()

    async def grade_all():
        async with closing(DockerExecutor()) as executor:
            return [
                await task.grade_submission(task.reference if script is None else script, executor)
                for script in scripts
            ]

    return asyncio.run(grade_all())


class ExampleTask(NamedTuple):
    files: dict
    reference_rewards: dict = {"reward": 1}
    empty_rewards: dict = {"reward": 0}


_HTTP_CHECK = (
    'python -c "import urllib.request as r; '
    "assert r.urlopen('http://localhost:8000/status').read() == b'up'\""
)
_WAIT_FOR_PORT = "until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.1; done"

EXAMPLE_TASKS = {
    "named-image": ExampleTask({}),
    "uploaded-environment": ExampleTask(
        {
            "instruction.md": "<!-- a canary line -->\n\nWrite the sum of data/numbers to total.",
            "environment/data/numbers": "3\n4\n35\n",
            "solution/solve.sh": "#!/bin/sh\necho $(($(paste -sd+ data/numbers))) >total\n",
            "tests/test.sh": make_test_script("grep -qx 42 /tmp/total"),
        }
    ),
    "pytest": ExampleTask(
        {
            "instruction.md": "Fix compute_mean in /app/stats.py.",
            "environment/Dockerfile": DOCKERFILE + "COPY . .\n",
            "environment/.dockerignore": "notes\n",
            "environment/notes/answer": "divide by the length",
            "environment/stats.py": "def compute_mean(values):\n    return sum(values)\n",
            "solution/solve.sh": "#!/bin/bash\ncp /solution/stats.py /app\n",
            "solution/stats.py": "from statistics import mean as compute_mean\n",
            "tests/test_stats.py": "import os, stats\n\ndef test_mean():\n"
            "    assert stats.compute_mean([1, 3]) == 2 and not os.path.exists('notes')\n",
            "tests/test.sh": make_test_script("python -m pytest -q /tests >&2"),
        }
    ),
    "service": ExampleTask(
        {
            "instruction.md": "Leave a server on port 8000 that answers /status with `up`.",
            "solution/solve.sh": "#!/bin/bash\nprintf up >status\n"
            f"nohup python -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 &\n{_WAIT_FOR_PORT}\n",
            "tests/test.sh": make_test_script(_HTTP_CHECK),
        }
    ),
    "entrypoint-and-healthcheck": ExampleTask(
        {
            "instruction.md": "Make the running server answer /status with `up`.",
            "task.toml": '[environment.healthcheck]\ncommand = ": </dev/tcp/127.0.0.1/8000"\n'
            "interval_sec = 0.2\nretries = 300\n",
            "environment/Dockerfile": DOCKERFILE + 'COPY start /\nENTRYPOINT ["sh", "/start"]\n',
            "environment/start": 'busybox httpd -p 127.0.0.1:8000 -h /app\nexec "$@"\n',
            "solution/solve.sh": "#!/bin/bash\nprintf up >/app/status\n",
            "tests/test.sh": make_test_script(_HTTP_CHECK),
        }
    ),
    "administration": ExampleTask(
        {
            "instruction.md": "Give /srv/private to the user nobody, with mode 700.",
            "solution/solve.sh": "#!/bin/bash\ninstall -d -o nobody -m 700 /srv/private\n",
            "tests/test.sh": make_test_script(
                "setpriv --reuid=65534 touch /srv/private/file && test -e /srv/private/file"
            ),
        }
    ),
    "users": ExampleTask(
        {
            "instruction.md": "Write your user name to /tmp/name.",
            "task.toml": NAMED_IMAGE + '[agent]\nuser = "nobody"\n[verifier]\nuser = 1\n',
            "solution/solve.sh": "#!/bin/bash\nwhoami >/tmp/name\n",
            "tests/test.sh": make_test_script('grep -qx nobody name && test "$(id -u)" = 1'),
        }
    ),
    "variables-and-resources": ExampleTask(
        {
            "instruction.md": "Write the greeting and the name to /tmp/message.",
            "task.toml": 'version = "1.0"\n' + NAMED_IMAGE + 'cpus = 1\nmemory = "256M"\n'
            'env = {GREETING = "${SI2CA_UNSET_VARIABLE:-hello}"}\n'
            '[solution.env]\nNAME = "it\'s me"\n[verifier.env]\nEXPECTED = "hello it\'s me"\n',
            "solution/solve.sh": '#!/bin/bash\necho "$GREETING $NAME" >message\n',
            "tests/test.sh": make_test_script(
                'test "$(cat message)" = "$EXPECTED" && ! python -c "b\'x\' * (400 << 20)"'
            ),
        }
    ),
    "partial-credit": ExampleTask(
        {
            "instruction.md": "Create the files a, b and c.",
            "environment/a": "",
            "solution/solve.sh": "#!/usr/bin/env python\nfor name in 'bc': open(name, 'w')\n",
            "tests/test.sh": "#!/usr/bin/env python\nimport json, os, sys\n"
            "count = sum(map(os.path.exists, 'abc'))\n"
            "open('/logs/verifier/reward.txt', 'w').write('0')\n"
            "with open('/logs/verifier/reward.json', 'w') as file:\n"
            "    json.dump({'reward': (count + 1) / 4, 'files': count}, file)\n"
            "sys.exit(1)\n",
        },
        reference_rewards={"reward": 1, "files": 3},
        empty_rewards={"reward": 0.5, "files": 1},
    ),
    "stale-reward": ExampleTask(
        {
            "solution/solve.sh": "#!/bin/bash\ntouch done\n"
            "echo '{\"reward\": 0.25}' >/logs/verifier/reward.json\n"
        }
    ),
    "separate-verifier": ExampleTask(
        {
            "instruction.md": "Write /tmp/out/result and /logs/artifacts/note.",
            "task.toml": 'artifacts = [{source = "/tmp/out", exclude = ["*.tmp"]}, "/tmp/dump"]\n'
            + NAMED_IMAGE
            + '[verifier]\nenvironment_mode = "separate"\n'
            '[[verifier.collect]]\ncommand = "cp /tmp/private /tmp/dump"\n',
            "solution/solve.sh": "#!/bin/bash\nmkdir out\n"
            "touch out/result out/a.tmp private /logs/artifacts/note\n",
            "tests/test.sh": make_test_script(
                "ls out/result dump /logs/artifacts/note >&2 && [ ! -e private -a ! -e out/a.tmp ]"
            ),
        }
    ),
    "verifier-image": ExampleTask(
        {
            "instruction.md": "Commit a file in a new git repository at /app/project.",
            "task.toml": 'artifacts = ["/app/project"]\n[verifier.environment]\nmemory_mb = 512\n',
            "environment/Dockerfile": DOCKERFILE + "RUN git config --global user.name agent "
            "&& git config --global user.email agent@localhost\n",
            "solution/solve.sh": "#!/bin/bash\ngit init -q project && cd project && touch a "
            "&& git add a && git commit -qm first\n",
            "tests/Dockerfile": f"FROM {IMAGE}\nCOPY test.sh /tests/\nRUN touch /verifier-only\n",
            "tests/test.sh": make_test_script(
                "test -e /verifier-only && git -C /app/project cat-file -e HEAD:a"
            ),
        }
    ),
}
