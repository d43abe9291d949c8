"""`si2ca improve`: repeat search, curation, training and evaluation, in rounds."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, Unpack

from pydantic import Field

from si2ca._search.options import SearchOptions
from si2ca._search.results import SearchResult
from si2ca._search.runner import run_search
from si2ca.commands.curate import curate
from si2ca.commands.evaluate import EvalOptions, EvalResult, run_evaluation
from si2ca.commands.export import AllEpisodesExcludedError, export
from si2ca.commands.keyword_types import ImproveKeywords
from si2ca.commands.option_types import ACCEPTS_PATH
from si2ca.commands.train import train
from si2ca.core.errors import BadInput, RunStoppedError
from si2ca.core.events import emit_event
from si2ca.core.interfaces.task import Task, TaskSource
from si2ca.core.interfaces.trainer import Trainer
from si2ca.core.interfaces.usage import Usage
from si2ca.core.metrics.intervals import Interval
from si2ca.core.runs.options import EpisodeOptions, JudgedRolloutOptions, Result, RolloutOptions
from si2ca.core.runs.run import (
    RunResult,
    get_default_run_directory,
    get_later_defaults,
    get_settings,
)
from si2ca.core.runs.run_plugins import RunPlugins
from si2ca.core.store import Store
from si2ca.core.tasks.task_list import TaskList
from si2ca.core.training.contamination import (
    Problem,
    check_disjoint,
    load_training_records,
    make_training_records,
    split_validation,
    write_training_records,
)
from si2ca.core.training.student import format_local_spec, get_student_name
from si2ca.core.values import FrozenModel, compute_hash

R = TypeVar("R", bound=RunResult)


class ImproveOptions(JudgedRolloutOptions):
    """The options of `si2ca improve`."""

    # `limit` and `only` change the validation split, so they cannot differ on resume.
    operational = JudgedRolloutOptions.operational - {"limit", "only"} | {
        "file",
        "rounds",
        "heldout",
    }

    file: Path | None = Field(None, description="A TOML file of these options.")
    model: Annotated[str, ACCEPTS_PATH] = Field(
        description="The initial policy, from which training starts: a hub id or a directory."
    )
    rounds: int = Field(2, ge=1, le=100, description="Number of rounds. Each trains one student.")
    strategy: str | None = Field(None, description="Curate with this strategy and skip the search.")
    judge: str | None = Field(None, description="Use only this judge.")
    search: dict[str, Any] = Field({}, description="Options of `si2ca search`.")
    keep: Literal["solved", "clean"] = Field("solved", description="Which episodes to train on.")
    trainer: str = Field(
        "sft", description="A trainer spec, as in train. grpo skips the search and the curation."
    )
    validation: str | None = Field(
        None,
        description="Tasks that decide whether a student is kept (default: a fraction of TASKS).",
    )
    validation_share: float = Field(
        0.2, gt=0, le=0.5, description="Fraction of the problems used for validation."
    )
    samples: int = Field(4, ge=1, le=1000, description="Episodes per task in each evaluation.")
    risk: float = Field(
        0.1,
        gt=0,
        lt=0.5,
        description="Significance level: the probability of keeping a student that is no better.",
    )
    heldout: str | None = Field(None, description="Held-out tasks for evaluating the final model.")

    @property
    def confidence(self) -> float:
        """The level of the two-sided interval that matches a one-sided test at level `risk`."""
        return 1 - 2 * self.risk


class Round(FrozenModel):
    """The result of one round: its student, and whether that becomes the next policy."""

    number: int
    policy: str
    strategy: str | None = None
    judge: str | None = None
    attempts: int = 1
    examples: int = 0
    student: str | None = None
    """None if curation produced no training data."""
    gain: Interval | None = None
    """The student's pass@1 minus the policy's on the validation tasks."""
    kept: bool = False
    spent: Usage = Usage()


class ImproveResult(Result):
    """The best model so far, and the result of each finished round."""

    model: str
    rounds: list[Round]
    tasks: int
    validation_tasks: int
    confidence: float = 0.8
    """The confidence level of each round's `gain`."""
    heldout: EvalResult | None
    """The comparison of `model` with the initial model on the held-out tasks."""
    stopped: str | None
    out: Path


def improve(file: str | Path | None = None, **options: Unpack[ImproveKeywords]) -> ImproveResult:
    """Run or resume rounds of search, curation, training and evaluation.

    A student becomes the next round's policy only if its validation pass@1 is significantly
    higher than the current policy's.

    Args:
        file: A TOML file of `ImproveOptions`. It takes precedence over `config`.
        **options: The fields of `ImproveOptions`, which override those in `file`.

    Returns:
        The best model and the rounds. `complete` is False if a stage stopped early.

    Raises:
        BadInput: An option is invalid or conflicts with the settings of the run directory, or the
            training, validation and held-out tasks overlap.
    """
    options["config"] = file or options.get("config")
    improve_options = ImproveOptions.load(**options)
    model = improve_options.model
    local_spec = format_local_spec(get_student_name(model), options_from=model)
    loop = _ImprovementLoop(improve_options.replace(model=local_spec))
    with Store(loop.run_directory, write=True) as store:
        return loop.run_rounds(store)


class _ImprovementLoop:
    """Runs the rounds. Each stage is a command with its own directory, and resumes from it."""

    def __init__(self, options: ImproveOptions) -> None:
        self._options = options
        self._plugins = RunPlugins(options)
        self._trainer = self._plugins.get_instance(Trainer, options.trainer)
        # Called even with `out`, because it also validates every spec.
        default_directory = get_default_run_directory("improve", options, self._plugins)
        self.run_directory = options.out or default_directory
        self._usages: list[Usage] = []
        inherited_records = load_training_records(get_student_name(options.model))
        self._tasks = self._load_tasks(options.tasks, options.limit, options.only)
        if options.validation:
            self._validation = self._load_tasks(options.validation)
            check_disjoint(self._validation, self._tasks, "validation")
        else:
            self._tasks, self._validation = split_validation(
                self._tasks, options.validation_share, options.seed, inherited_records
            )
        if not self._validation:
            raise BadInput("improve needs at least 2 problems: one to train on, one to validate on")
        trained_records = [record for record in inherited_records if record.use == "trained"]
        check_disjoint(self._validation, trained_records, "validation")
        if options.heldout:
            used_problems: list[Problem] = [*self._tasks, *self._validation, *inherited_records]
            check_disjoint(self._load_tasks(options.heldout), used_problems, "heldout")
        if shared_names := options.search.keys() & JudgedRolloutOptions.model_fields.keys():
            raise BadInput(
                f"search.{min(shared_names)} applies to every stage; set it above the table"
            )
        SearchOptions.load(tasks=options.tasks, model=options.model, **options.search)

    def run_rounds(self, store: Store) -> ImproveResult:
        """Run the rounds that `store` has no result for, then the held-out evaluation."""
        options = self._options
        self._check_or_save_settings(store)
        rounds = [Round(**fields) for fields in store.get_metadata("rounds") or ()]
        self._usages = [round_.spent for round_ in rounds]
        heldout_result = stop_reason = None
        try:
            while len(rounds) < options.rounds:
                rounds.append(self._run_round(rounds, store))
                store.put_metadata("rounds", [round_.model_dump(mode="json") for round_ in rounds])
            if options.heldout:
                heldout_result = self._evaluate_heldout(options.heldout, rounds)
        except RunStoppedError as error:
            stop_reason = str(error)
        result = ImproveResult(
            complete=stop_reason is None,
            model=self._get_current_policy(rounds),
            rounds=rounds,
            tasks=len(self._tasks),
            validation_tasks=len(self._validation),
            confidence=options.confidence,
            heldout=heldout_result,
            stopped=stop_reason,
            out=self.run_directory,
        )
        store.put_metadata("result", result.model_dump(mode="json"))
        return result

    def _load_tasks(
        self, spec: str, limit: int | None = None, only: tuple[str, ...] = ()
    ) -> list[Task]:
        source = self._plugins.get_instance(TaskSource, spec)
        return list(TaskList(source, limit, self._options.include_flagged, only))

    def _check_or_save_settings(self, store: Store) -> None:
        tasks_digest = compute_hash(*(task.digest for task in [*self._tasks, *self._validation]))
        self._plugins.spec_names.load_spec_names(store)
        settings = {"command": "improve"} | get_settings(self._options, self._plugins)
        store.check_or_save_settings(
            settings | {"tasks_digest": tasks_digest}, get_later_defaults(self._options)
        )
        self._plugins.spec_names.save_spec_names(store)

    def _get_current_policy(self, rounds: list[Round]) -> str:
        kept_students = [round_.student for round_ in rounds if round_.kept and round_.student]
        return kept_students[-1] if kept_students else self._options.model

    def _get_training_episode_options(self) -> dict[str, Any]:
        """Return the episode options for `train`. Without `mode`, code tasks use `answer` mode."""
        options = self._options
        uses_answer_mode = options.mode == "answer" or (
            options.mode is None and all(task.default_mode == "repair" for task in self._tasks)
        )
        if self._trainer.example_kind != "tasks" or uses_answer_mode:
            return {}
        return options.model_dump(include=set(EpisodeOptions.model_fields) - {"plugin"})

    def _run_round(self, previous_rounds: list[Round], store: Store) -> Round:
        options, first_usage_index = self._options, len(self._usages)
        number, policy = len(previous_rounds) + 1, self._get_current_policy(previous_rounds)
        current = Round(number=number, policy=policy)
        directory = self.run_directory / f"round-{number}"
        emit_event("round", message=f"Round {number} of {options.rounds}, from {policy}")
        data: str | Path = options.tasks
        task_ids = [task.id for task in self._tasks if not task.flag]
        if self._trainer.example_kind == "conversations":
            current = self._run_curation(current, previous_rounds, directory, store)
            data, task_ids = directory / "sft.jsonl", []
            try:
                export(directory / "curate", keep=options.keep, out=data)
            except AllEpisodesExcludedError:
                return current.replace(spent=sum(self._usages[first_usage_index:], Usage()))
        train_result = train(
            options.trainer,
            data,
            only=task_ids,
            model=policy,
            out=directory / "student",
            seed=(options.seed + number) % 2**32,
            executor=options.executor,
            plugin=options.plugin,
            **self._get_training_episode_options(),
        )
        student_name = get_student_name(train_result.model)
        validation_records = make_training_records(self._validation, "selected")
        write_training_records(
            Path(student_name), [*load_training_records(student_name), *validation_records]
        )
        student = format_local_spec(student_name, options_from=policy)
        # Each round has new seeds: those on which the policy was selected would overestimate it.
        eval_options = EvalOptions(
            **self._get_stage_options(directory / "eval", number, self._validation)
            | {"tasks": options.validation or options.tasks},
            model=student,
            base=policy,
            samples=options.samples,
            confidence=options.confidence,
            skip_seen=True,
        )
        eval_result = run_evaluation(eval_options, for_model_selection=True)
        gain = self._record_stage_result(eval_result).gain[1]
        return current.replace(
            examples=train_result.examples,
            student=student,
            gain=gain,
            kept=gain.low > 0,
            spent=sum(self._usages[first_usage_index:], Usage()),
        )

    def _run_curation(
        self, current: Round, previous_rounds: list[Round], directory: Path, store: Store
    ) -> Round:
        options = self._options
        model_options = options.model_dump(include={"judge_model", "judge_api_base"})
        model_options["model"] = current.policy
        strategy, judge, attempts = options.strategy, options.judge, 1
        if previous_rounds and not previous_rounds[-1].kept:
            # The policy has not changed, so the previous round's search still applies.
            strategy, judge = previous_rounds[-1].strategy, previous_rounds[-1].judge
            attempts = previous_rounds[-1].attempts
        elif strategy is None:
            # Repeating the search with a larger budget could change the strategy mid-curation.
            metadata_key = f"search-{current.number}"
            if stored_fields := store.get_metadata(metadata_key):
                search_result = SearchResult(**stored_fields)
            else:
                fields = self._get_stage_options(directory / "search", current.number, self._tasks)
                fields |= model_options | {"judge": judge} | options.search
                search_result = run_search(SearchOptions.load(**fields))
            self._record_stage_result(search_result)
            store.put_metadata(metadata_key, search_result.model_dump(mode="json"))
            strategy, judge = search_result.strategy, search_result.judge
            attempts = search_result.attempts
        fields = self._get_stage_options(directory / "curate", current.number, self._tasks)
        fields |= model_options | {"strategy": strategy, "judge": judge, "attempts": attempts}
        curate_result = self._record_stage_result(curate(**fields))
        return current.replace(
            strategy=curate_result.strategy, judge=curate_result.judge, attempts=attempts
        )

    def _evaluate_heldout(self, tasks: str, rounds: list[Round]) -> EvalResult:
        last_kept_number = max((round_.number for round_ in rounds if round_.kept), default=0)
        directory = self.run_directory / f"heldout-{last_kept_number}-{compute_hash(tasks)[:8]}"
        eval_options = EvalOptions(
            **self._get_stage_options(directory, 0, []) | {"tasks": tasks},
            model=self._get_current_policy(rounds),
            base=self._options.model if last_kept_number else "none",
            samples=self._options.samples,
        )
        return self._record_stage_result(run_evaluation(eval_options))

    def _get_stage_options(
        self, directory: Path, round_number: int, tasks: list[Task]
    ) -> dict[str, Any]:
        """Return the rollout options of a stage, with the remaining budgets."""
        options, total_usage = self._options, sum(self._usages, Usage())
        fields = options.model_dump(include=set(RolloutOptions.model_fields) - {"limit"})
        if options.budget_tokens is not None:
            fields["budget_tokens"] = max(options.budget_tokens - total_usage.tokens, 0)
        if options.budget_money is not None:
            fields["budget_money"] = max(options.budget_money - (total_usage.money or 0), 0)
        seed = options.seed + round_number * options.samples
        return fields | {"out": directory, "seed": seed, "only": [task.id for task in tasks]}

    def _record_stage_result(self, result: R) -> R:
        """Add the stage's usage to the total. Raise `RunStoppedError` if it is incomplete."""
        self._usages += result.spent.values()
        if not result.complete:
            reason = result.stopped or "some episodes failed with infrastructure errors"
            raise RunStoppedError(f"{result.out}: {reason}")
        return result
