from pathlib import Path

import pytest

from support.loopback_server import LoopbackServer
from support.proxy_server import reply_with_commands

EXAMPLE_PLUGIN = Path(__file__).parents[2] / "examples" / "judge_and_source.py"


@pytest.fixture
def upstream():
    with LoopbackServer(reply_with_commands) as server:
        yield server


@pytest.fixture
def options(upstream, tmp_path):
    return {
        "model": "openai/scripted",
        "api_base": upstream.url,
        "strategy": "full",
        "judge": "shortest",
        "plugin": EXAMPLE_PLUGIN,
        "out": tmp_path / "run",
    }
