"""Runs a search in a run directory: splits the tasks, runs the loop and writes the results."""

from itertools import starmap

from si2ca._search.best_config import write_best_config
from si2ca._search.options import SearchOptions
from si2ca._search.results import Cycle, SearchResult
from si2ca._search.split import split_tasks
from si2ca.core.blocking import run_sync
from si2ca.core.interfaces.model import Model
from si2ca.core.interfaces.usage import Usage
from si2ca.core.runs.run import Run, open_run


def run_search(options: SearchOptions) -> SearchResult:
    """Run or resume a search. Unlike `si2ca.search`, this writes no HTML report.

    Args:
        options: The validated search options.

    Returns:
        The search result. If the search stopped early, its `stopped` field gives the reason.

    Raises:
        BadInput: A spec is invalid, a requested judge is incompatible with its model, or there
            are fewer than 2 distinct problems.
    """
    return run_sync(_open_run_and_search(options))


async def _open_run_and_search(options: SearchOptions) -> SearchResult:
    async with open_run("search", options) as run:
        with run.plugins.wrap_plugin_errors():
            return run.save_result(await _run_search_loop(run, options))


async def _run_search_loop(run: Run, options: SearchOptions) -> SearchResult:
    # Imported here because they load numpy and Optuna, which `--help` does not need.
    from si2ca._search.evaluation.run_evaluator import RunEvaluator
    from si2ca._search.loop import SearchLoop
    from si2ca._search.proposal.llm_proposer import LlmProposer
    from si2ca._search.screening.runner import screen_logs
    from si2ca._search.space import SearchSpace
    from si2ca._search.studies import StudyWriter

    selection_ids, confirmation_ids = split_tasks(
        (task.id for task in run.tasks), options.seed, options.max_tasks
    )
    indices = {task_id: index for index, task_id in enumerate(selection_ids + confirmation_ids)}
    tasks = sorted(
        (task for task in run.tasks if task.id in indices), key=lambda task: indices[task.id]
    )
    initial_strategies = []
    if options.logs:
        screening = screen_logs(options.logs, top_count=1)
        initial_strategies = [row.strategy for row in screening.windows + screening.rules]
    space = await SearchSpace.from_options(run.plugins, options, tasks)
    study_writer = StudyWriter(run.store.directory, options.storage)
    evaluator = RunEvaluator(run, tasks, options)
    llm_proposer = None
    if endpoint := options.get_proposer_endpoint():
        model = run.plugins.get_instance(Model, *endpoint)
        llm_proposer = LlmProposer(
            run.episode_runner.wrap_model(model, "proposer"), evaluator, options
        )
    split_sizes = len(selection_ids), len(confirmation_ids)
    loop = SearchLoop(evaluator, space, options, split_sizes, llm_proposer)

    def write_study(cycle: Cycle) -> None:
        trials = starmap(loop.pool.proposer.make_result_trial, loop.leaderboard.items())
        study_writer.write_study(cycle, list(trials))

    summary = await loop.run(initial_strategies, on_cycle_end=write_study)
    config_path = next_command = None
    if summary.best_guess or not summary.stopped:
        config_path, next_command = write_best_config(summary, run, options)
    outcomes = evaluator.outcomes.values()
    fields = dict(summary) | run.get_result_fields(outcomes, summary.stopped, len(tasks))
    return SearchResult(
        **fields,
        objective=options.objective,
        cost_unit=evaluator.meter.unit,
        token_price=options.token_price,
        turn_price=options.turn_price,
        episodes=len(outcomes),
        errors=sum(not outcome.is_final for outcome in outcomes),
        charged=sum((outcome.charged for outcome in outcomes), Usage()),
        config=config_path,
        next_command=next_command,
    )
