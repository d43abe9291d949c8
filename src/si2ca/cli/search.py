"""The terminal output of `si2ca search`."""

import shlex

from si2ca._search.options import SearchOptions
from si2ca._search.results import ArmResult, SearchResult
from si2ca.cli.output import (
    format_difference,
    format_rate,
    print_cost_table,
    print_line,
    print_run_summary,
    print_table,
)
from si2ca.cli.typer_adapter import CliCommand
from si2ca.commands.search import SearchResultWithReport, search
from si2ca.core.interfaces.usage import Usage
from si2ca.reporting.search_summary import (
    describe_helpful_phases,
    describe_penalty,
    describe_phase,
    describe_saved_config,
)


def print_result(result: SearchResultWithReport) -> None:
    if result.selection:
        _print_selection(result)
    if result.phase_effects:
        _print_phases(result)
    if result.best_guess and result.standard and result.standard.tasks:
        print_line("Confirmation, on tasks that were not used to choose the strategy:")
        print_table(
            ["strategy", "judge", ">tasks", ">resolved (95%)", ">cost", ">turns"],
            [
                [
                    *_format_arm(arm),
                    format_rate(arm.resolve_rate),
                    f"{arm.cost_ratio:.2f}x",
                    f"{arm.turn_ratio:.2f}x",
                ]
                for arm in (result.best_guess, result.standard)
            ],
        )
    spent = sum(result.spent.values(), Usage())
    print_cost_table({"charged (without cache sharing)": result.charged, "spent": spent})
    for name, reason in result.left_out.items():
        print_line(f"Excluded {name}: {reason}")
    if result.cut_by_budget:
        print_line("The budget made some batches smaller.")
    if result.errors:
        print_line(
            f"{result.errors} episodes failed with an infrastructure error. "
            "They are excluded from these results and retried on resume."
        )
    if result.config:
        _print_conclusion(result)
    print_run_summary(result)
    print_line(f"Report: {result.report}")
    if result.next_command:
        print_line(f"Next: {result.next_command}")


def _print_selection(result: SearchResult) -> None:
    print_line(
        "A strategy sets the turns that sample several candidate actions; a judge picks one."
    )
    print_line("`standard` samples one action per turn. Strategies tried, best first:")
    print_table(
        ["strategy", "judge", ">tasks", ">gain (95%)", ">cost", ">net gain"],
        [
            [
                *_format_arm(entry),
                "" if entry.strategy == "standard" else format_difference(entry.gain),
                f"{entry.cost_ratio:.2f}x",
                f"{100 * entry.expected:+.1f}",
            ]
            for entry in result.selection
        ],
    )
    print_line("Gain: the estimated percentage of tasks resolved, minus that of standard.")
    print_line(f"Cost: {result.cost_unit}, relative to standard.")
    print_line(f"Net gain: the gain minus {describe_penalty(result)}.")
    print_line()


def _print_phases(result: SearchResult) -> None:
    phases = result.phase_effects
    print_line(f"Estimated gain from judging {phases[0].k} candidates in one phase only:")
    print_table(
        ["phase", ">share of turns", ">gain (95%)"],
        [
            [describe_phase(phase), f"{phase.turn_fraction:.0%}", format_difference(phase.gain)]
            for phase in phases
        ],
    )


def _format_arm(arm: ArmResult) -> list[object]:
    return [arm.strategy, "" if arm.strategy == "standard" else arm.judge, arm.tasks]


def _print_conclusion(result: SearchResult) -> None:
    print_line("Result")
    best = result.best_guess
    if best:
        _print_best_candidate(result, best)
    else:
        print_line("  No strategy is eligible with these judges and this --max-cost.")
    print_line(f"  Verdict: {result.verdict}. {_explain_verdict(result) if best else ''}".rstrip())
    if result.tasks_needed and result.gain_to_detect:
        print_line(
            f"  Detecting a gain of {100 * result.gain_to_detect:.1f} points with 80% power "
            f"needs about {result.tasks_needed:,} held-out tasks."
        )
    if result.phase_effects:
        print_line(f"  {describe_helpful_phases(result.phase_effects)}")
    if baseline := result.retry_baseline:
        basis = "the same cost" if best else "the cost of two attempts"
        print_line(
            f"  For {basis}, standard sampling with retries of its failures would resolve "
            f"{format_rate(baseline.resolve_rate)}."
        )
        if best and result.objective != "yield" and baseline.gain.estimate > best.gain.estimate:
            print_line("  To maximize resolved tasks, use --objective yield or curate --attempts.")
    if result.probability_better is not None:
        print_line(
            "  Counting all episodes, the probability that the best candidate is worth its cost is "
            f"{result.probability_better:.0%}."
        )
    print_line(f"  {result.config} contains {describe_saved_config(result)}.")
    print_line()


def _print_best_candidate(result: SearchResult, best: ArmResult) -> None:
    print_line(f"  Best candidate: {_format_flags(best.strategy, best.judge)}")
    if result.standard and best.tasks:
        print_line(
            f"  On {best.tasks:,} held-out tasks it resolved {best.resolve_rate.estimate:.1%}, "
            f"against {result.standard.resolve_rate.estimate:.1%} for standard sampling, "
            f"at {best.cost_ratio:.2f}x the cost."
        )
    print_line(
        f"  Gain: {format_difference(best.gain)}. Net gain: {format_difference(best.objective)}."
    )
    if result.confidence > 0.95:
        print_line(
            f"  These are {result.confidence:.2%} intervals, because earlier searches in this "
            "run directory used the same held-out tasks."
        )


def _explain_verdict(result: SearchResult) -> str:
    baseline = "retries" if result.objective == "yield" else "standard sampling"
    is_worth_cost = result.best_guess is not None and result.best_guess.objective.low > 0
    cost_clause = "with its cost counted" if is_worth_cost else "but may not be worth its cost"
    return {
        "better": f"It beats {baseline}, {cost_clause}.",
        "worse": f"It loses to {baseline}, with its cost counted.",
        "no detectable difference": f"These tasks do not show whether it beats {baseline}.",
    }[result.verdict]


def _format_flags(strategy: str, judge: str) -> str:
    return shlex.join(["--strategy", strategy, "--judge", judge])


command = CliCommand(search, SearchOptions, print_result)
