"""The stored record of an episode: its turns, candidates and outcome."""

from typing import Any, Literal, Self

from pydantic import field_validator

from si2ca.core.grading import Grade
from si2ca.core.interfaces.environment import Action, Mode, Observation
from si2ca.core.interfaces.judge import Score
from si2ca.core.interfaces.model import Message, Reply
from si2ca.core.interfaces.strategy import Draft, Progress
from si2ca.core.interfaces.usage import Usage
from si2ca.core.values import FrozenModel

Status = Literal["submitted", "turn_limit", "format_error", "context_overflow", "error"]
"""Why an episode ended."""

Decision = Literal[
    "score_comparison",
    "random_tie",
    "identical_command",
    "only_valid_toolcall",
    "both_invalid",
    "parse_fallback",
    "single_candidate",
    "teacher_unavailable",
    "majority_vote",
    "judge_overflow",
]
"""How a turn's candidate was selected.

`teacher_unavailable` means that the judge failed, and the episode is rerun on resume.
`judge_overflow` means that the turn exceeds the judge's context, which a rerun cannot change.
"""


class Arm(FrozenModel):
    """An experimental condition: the specs of a policy model, a strategy and a judge."""

    model: str
    strategy: str
    judge: str


class Candidate(FrozenModel):
    """One of the replies sampled for a turn."""

    reply: Reply
    command: str | None = None
    """The shell commands or the code, or None if the reply has no valid action."""
    writes: bool = False
    """Whether the action may modify the workspace."""
    score: Score | None = None
    """None if the judge did not score this candidate."""
    normalized_hash: str | None = None
    """See `Action.normalized_hash`."""
    resolved: bool | None = None
    """Whether the candidate passes all hidden tests, or None if it was not graded.

    The candidates of a branched turn are graded after the episode, if each is a whole submission.
    """
    fraction: float | None = None
    """The fraction of hidden tests that the candidate passes, or None if it was not graded."""

    @classmethod
    def from_reply(cls, reply: Reply, action: Action | None, score: Score | None = None) -> Self:
        """Return the stored form of `reply`. Without a valid `action`, it has no score."""
        if action is None:
            return cls(reply=reply)
        return cls(
            reply=reply,
            command=action.text,
            writes=action.writes,
            normalized_hash=action.normalized_hash,
            score=score,
        )

    def to_draft(self) -> Draft:
        """Return what a strategy sees of this candidate, which excludes its score and grade."""
        return Draft(
            command=self.command,
            writes=self.writes,
            text=self.reply.message.content,
            normalized_hash=self.normalized_hash,
            mean_logprob=self.reply.mean_logprob,
            mean_entropy=self.reply.mean_entropy,
        )


class PromptTokens(FrozenModel):
    """The token ids of a turn's prompt, without those that it shares with the previous turn."""

    shared_count: int
    """The length of the prefix shared with the previous turn's prompt and selected reply."""
    ids: tuple[int, ...]
    """The ids after that prefix."""


class Turn(FrozenModel):
    """One turn: its candidates, which one was executed and why, and the result."""

    at: Progress
    """The episode's progress before this turn."""
    candidates: tuple[Candidate, ...]
    winner: int
    """The index of the selected candidate."""
    decision: Decision
    phase: str | None = None
    """The strategy's `Branch.phase`."""
    observation: Observation | None = None
    """None if the selected candidate has no valid action."""
    response: tuple[Message, ...] = ()
    """The environment's messages that follow the selected reply."""
    draw_seconds: float = 0
    """Wall-clock time spent sampling the candidates."""
    judge_seconds: float = 0
    """Wall-clock time spent selecting one."""
    prompt_tokens: PromptTokens | None = None
    """Set by the proxy, if the model's server returns token ids."""

    @property
    def gated(self) -> bool:
        """Whether a strategy that names its phases sampled only one candidate for this turn."""
        return self.phase is not None and len(self.candidates) == 1

    @property
    def label(self) -> str:
        """The decision label: `DECISION`, `PHASE:DECISION` or `gated:PHASE`."""
        if self.phase is None:
            return self.decision
        return f"gated:{self.phase}" if self.gated else f"{self.phase}:{self.decision}"


class JudgeCounts(FrozenModel):
    """Sums over an episode's branched turns, from which the judge's quality is estimated."""

    graded_turns: int = 0
    """Turns whose valid candidates were all graded. The next four fields are sums over these."""
    selected_resolved: int = 0
    """Turns at which the selected candidate passes."""
    first_resolved: int = 0
    """Turns at which the first sample passes, which is the one that `standard` would execute."""
    random_resolved: float = 0
    """The expected number of turns at which a random valid candidate passes."""
    oracle_resolved: int = 0
    """Turns at which any candidate passes."""
    pairs: int = 0
    """Pairs of judged candidates of which exactly one passes."""
    correct_pairs: float = 0
    """Those pairs in which the passing candidate scored higher. A tie counts as one half."""
    resampled_turns: int = 0
    """Turns at which two judge samples each ranked the same pair of candidates."""
    consistent_turns: float = 0
    """The sum, over those turns, of the fraction of such rankings that agree."""


class Outcome(FrozenModel):
    """The summary of an episode, without its transcript."""

    arm: Arm
    task_id: str
    seed: int
    status: Status
    source: str = ""
    """The dataset that the task comes from."""
    mode: Mode | None = None
    graded: bool = True
    """False if there is no reward: the task has no usable tests, or an import had no result."""
    resolved: bool = False
    """Whether all hidden tests passed."""
    fraction: float = 0
    """The fraction of hidden tests that passed."""
    turns: int = 0
    labels: dict[str, int] = {}
    """The number of turns with each decision label."""
    cost: dict[str, Usage] = {}
    """The episode's cost if nothing were cached, by purpose: `kept`, `discarded` and `judge`."""
    seconds: float = 0
    error: str | None = None
    """The infrastructure error, if `status` is `error`. Such an episode has no reward."""
    flag: str | None = None
    """The task's defect, if `error` is one that every episode of the task has."""
    judge_counts: JudgeCounts = JudgeCounts()
    episode_id: str | None = None
    """The id of an episode that the proxy recorded."""
    reward: float | None = None
    """The reward that was posted to the proxy. At 1 or above, the episode is resolved."""

    @property
    def charged(self) -> Usage:
        """The sum of `cost` over all purposes."""
        return sum(self.cost.values(), Usage())

    def count_decisions(self, decision: Decision) -> int:
        """Count the turns that ended with `decision`, in any phase."""
        return sum(
            count for label, count in self.labels.items() if label.rpartition(":")[2] == decision
        )

    @property
    def is_final(self) -> bool:
        """False after an infrastructure or judge failure. Such an episode is rerun on resume."""
        return self.status != "error" and not self.count_decisions("teacher_unavailable")


class Segment(FrozenModel):
    """A conversation that an external agent replaced with a summary, to shorten its context."""

    opening: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    turns: tuple[Turn, ...]


class Episode(FrozenModel):
    """One rollout of one task, with its transcript."""

    outcome: Outcome
    opening: tuple[Message, ...] = ()
    """The prompt of the first turn."""
    tools: tuple[dict[str, Any], ...] = ()
    turns: tuple[Turn, ...] = ()
    submission: str = ""
    """The code or the patch that was graded."""
    grade: Grade | None = None
    origin: dict[str, Any] = {}
    """Metadata of an imported episode that maps to no other field."""
    earlier_segments: tuple[Segment, ...] = ()
    """The conversations before `opening`, if the proxy saw the agent compact its context."""

    def split_segments(self) -> list["Episode"]:
        """Return one episode for each of `earlier_segments`, and then this one."""
        earlier = [Episode(outcome=self.outcome, **dict(item)) for item in self.earlier_segments]
        return [*earlier, self]

    @field_validator("turns")
    @classmethod
    def _restore_last_outputs(cls, turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
        restored_turns, last_output = [], None
        for turn in turns:
            if turn.at.last_output is None and last_output is not None:
                turn = turn.replace(at=turn.at.replace(last_output=last_output))
            restored_turns.append(turn)
            last_output = turn.observation.text if turn.observation else last_output
        return tuple(restored_turns)

    @property
    def messages(self) -> list[Message]:
        """The conversation as the policy saw it, without the discarded candidates."""
        messages = list(self.opening)
        for turn in self.turns:
            messages += [turn.candidates[turn.winner].reply.message, *turn.response]
        return messages
