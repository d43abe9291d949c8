"""The scripted agent that `harbor_trials.py` runs under Harbor's interpreter."""

import json
import os

from harbor.agents.base import BaseAgent


class ScriptedAgent(BaseAgent):
    """Runs the commands in the variable SCRIPTED_COMMANDS, a JSON list, one by one."""

    @staticmethod
    def name():
        return "scripted"

    def version(self):
        return "1"

    async def setup(self, environment):
        pass

    async def run(self, instruction, environment, context):
        for command in json.loads(os.environ["SCRIPTED_COMMANDS"]):
            await environment.exec(command)
