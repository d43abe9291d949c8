"""The simulation of simulator_world.py as a plugin: a task source, a model and a judge.

    si2ca search simulated:RUNS,helps=late,effect=0.1 --model simulated --judge simulated \\
        --plugin benchmarks/simulator.py

RUNS is a file of mini-swe-agent runs, which the episodes use as templates. No real model is called
and no command is run.
"""

import json
import sys
from functools import cache
from pathlib import Path
from statistics import fmean

from pydantic import Field

from si2ca import Grade, Judge, Message, Model, Reply, Score, Task, TaskSource, Usage, hookimpl
from si2ca.core.grading import TestResult
from si2ca.core.interfaces.environment import Action, Environment, Observation
from si2ca.core.interfaces.judge import JudgeSample
from si2ca.core.runs.attempts import ATTEMPT_SEED_STRIDE

# A plugin file is loaded by path, so its directory is not on sys.path.
sys.path.append(str(Path(__file__).parent))
import simulator_world as sim

_get_scenario = cache(sim.Scenario)


class SimulatedTasks(TaskSource):
    """Simulated tasks in which judging helps at known turns."""

    main_option = "runs"
    runs: Path = Field(description="A file of mini-swe-agent runs.")
    helps: sim.RelevantTurns = Field("after_failures", description="The turns where judging helps.")
    effect: float = Field(0.1, gt=0, le=0.2, description="The true gain of `full`.")
    count: int = Field(1000, ge=1, description="The number of tasks.")
    seed: int = Field(0, description="The random seed of the tasks.")

    def tasks(self):
        for number in range(self.count):
            yield SimulatedTask(id=f"sim-{number}", instruction="", number=number, origin=self)

    @property
    def scenario(self):
        return _get_scenario(self.runs, self.helps, self.effect)


class SimulatedTask(Task):
    number: int
    origin: SimulatedTasks

    def create_environment(self, config, executor):
        return SimulatedEnvironment(self)

    async def grade_submission(self, submission, executor):
        source = self.origin
        passed = source.scenario.is_resolved(source.seed, self.number, *json.loads(submission))
        return Grade(results=(TestResult(verdict="passed" if passed else "wrong_answer"),))


class SimulatedEnvironment(Environment):
    """Each observation contains all the state that the model needs to simulate the next turn."""

    def __init__(self, task):
        self._scenario = scenario = task.origin.scenario
        self._template_index, self._path_id = scenario.start_episode(task.origin.seed, task.number)
        self._turns, self._recorded_count = scenario.templates[self._template_index]
        self._relevance_mask = scenario.relevance_masks[self._template_index]
        self._turn_index, self._quality_gain = 0, 0.0
        self.max_turns = self._turn_count = len(self._turns)
        self._initial_state = self._encode_state()

    def get_initial_messages(self):
        return [Message(role="user", content=self._initial_state)]

    def parse_action(self, reply):
        return Action(
            commands=(reply.content,),
            normalized_hash=reply.content,
            writes=json.loads(reply.content)["writes"],
        )

    def format_observation(self, reply, observation):
        return [Message(role="user", content=observation.outputs[0])]

    async def step(self, action):
        index, action_id = self._turn_index, json.loads(action.text)["variant"]
        if index == 0:
            self._path_id = sim.start_attempt(self._path_id, json.loads(action.text)["attempt"])
        if self._relevance_mask[index]:
            row = sim.get_row_index(self._path_id, index)
            self._quality_gain += sim.get_quality_gain(row, action_id)
        self._path_id = sim.get_next_path_id(self._path_id, index, action_id)
        self._turn_index += 1
        if self._turn_index == self._recorded_count:
            self._turn_count = self._scenario.get_turn_count(
                self._template_index, self._path_id, self._quality_gain
            )
        submitted = self._turn_index == self._turn_count
        return Observation(
            outputs=("" if submitted else self._encode_state(),),
            exit_code=self._turns[index].fails,
            mutated=action.writes,
            submitted=submitted,
            state=str(self._path_id),
        )

    async def get_submission(self):
        return json.dumps([self._path_id, self._quality_gain])

    def _encode_state(self):
        """Return the next turn's state as JSON. Its keys are part of the request cache keys."""
        turn = self._turns[self._turn_index]
        return json.dumps(
            {
                "place": [self._path_id, self._turn_index],
                "writes": turn.draft.writes,
                "sees": self._relevance_mask[self._turn_index],
                "lengths": [turn.prompt_tokens, turn.generated_tokens, turn.judge_prompt_tokens],
            }
        )


class SimulatedModel(Model):
    """Serves as both the policy and the judge model of the simulation."""

    async def generate(self, request, draws):
        state = json.loads(request.messages[-1].content)
        (path_id, turn_index), is_relevant = state["place"], state["sees"]
        prompt_tokens, generated_tokens, judge_prompt_tokens = state["lengths"]
        attempt = request.seed // ATTEMPT_SEED_STRIDE
        if turn_index == 0:
            path_id = sim.start_attempt(path_id, attempt)
        row = sim.get_row_index(path_id, turn_index)
        if "judge" in state:
            outputs = sim.get_judge_scores(row, state["judge"], is_relevant)[
                draws.start : draws.stop
            ]
            usage = Usage(prompt=judge_prompt_tokens, generated=sim.JUDGE_REPLY_TOKENS)
        else:
            action = {"turn": turn_index, "attempt": attempt, "writes": state["writes"]}
            outputs = [action | {"variant": sim.get_action_id(row, index)} for index in draws]
            usage = Usage(prompt=prompt_tokens, generated=generated_tokens)
        messages = (Message(role="assistant", content=json.dumps(output)) for output in outputs)
        return [Reply(message=message, usage=usage) for message in messages]


class SimulatedJudge(Judge):
    """Scores each candidate with the mean of the simulated model's samples."""

    samples: int = Field(
        sim.DEFAULT_JUDGE_SAMPLES, ge=1, le=4, description="Samples per candidate."
    )

    async def score(self, case):
        state = json.loads(case.request.messages[-1].content)
        sample_count = case.samples or self.samples
        scores = []
        for _, action in case.candidates:
            query = state | {"judge": json.loads(action.text)["variant"], "samples": sample_count}
            request = case.request.replace(
                messages=(Message(role="user", content=json.dumps(query)),), cache_after=()
            )
            replies = await case.model.draw(request, range(sample_count))
            totals = [float(reply.message.content) for reply in replies]
            samples = [JudgeSample(total=total) for total in totals]
            scores.append(Score(value=fmean(totals), samples=samples))
        return scores


@hookimpl
def si2ca_task_sources():
    return {"simulated": SimulatedTasks}


@hookimpl
def si2ca_models():
    return {"simulated": SimulatedModel}


@hookimpl
def si2ca_judges():
    return {"simulated": SimulatedJudge}
