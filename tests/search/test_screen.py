import json

import pyarrow
import pyarrow.parquet
import pytest

import si2ca
from si2ca import BadInput, cli
from si2ca._search.evaluation.turn_features import compute_margin
from si2ca.commands.screen import screen
from support import simulation

COMMANDS = ["ls > /dev/null", "cat a.py", "sed -i s/a/b/ a.py", "cat a.py", "rm b.py", "ls", "ls"]


def make_dataset_row(confident_turns, strategy="full_self_judgement"):
    """Return a row in the released dataset's format, with large margins at `confident_turns`."""
    steps, messages = [], [{"role": "user", "content": "Fix it."}]
    for turn, command in enumerate(COMMANDS):
        candidates = [
            {
                "idx": index,
                "command": command,
                "usage": {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100},
                "judge": {
                    "n_samples": 3,
                    "mean_weighted_total": total,
                    "samples": [{"weighted_total": total + noise} for noise in (-0.5, 0, 0.5)],
                },
            }
            for index, total in enumerate((6, 9 if turn in confident_turns else 6.2))
        ]
        steps.append(
            {
                "step": turn,
                "decision": "score_comparison",
                "winner_idx": 1,
                "candidates": candidates,
            }
        )
        result = f"<returncode>{int(turn == 5)}</returncode>"
        messages += [{"role": "assistant", "content": None}, {"role": "tool", "content": result}]
    return {
        "instance_id": "a",
        "curation_strategy": strategy,
        "messages": messages,
        "self_judgement_log": json.dumps(steps),
    }


def write_parquet(path, rows):
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def test_best_window_covers_the_turns_with_large_margins(tmp_path):
    other_rows = [make_dataset_row((), "discovered_strategy"), make_dataset_row((), "standard")]
    write_parquet(
        tmp_path / "full" / "train-0.parquet", [make_dataset_row((2, 3, 4))] * 3 + other_rows
    )
    result = screen(tmp_path)
    best = result.windows[0]
    assert best.strategy == "window:start=2,until_mutation=2"
    assert (best.margin, best.extra_tokens) == pytest.approx((1, 3 / 7))
    assert (result.episodes, result.turns, result.skipped) == (3, 21, 2)


def test_exit_codes_in_messages_produce_rules_on_failures(tmp_path):
    result = screen(write_parquet(tmp_path / "a.parquet", [make_dataset_row((6,))]))
    assert result.rules[0].strategy == "rules:draw 2 if failures>=1"


def test_score_difference_within_sampling_noise_has_zero_margin():
    assert compute_margin([(6, [4, 6, 8]), (7, [5, 7, 9])]) == 0
    assert compute_margin([(6, [6, 6, 6]), (7, [7, 7, 7])]) == 1
    assert compute_margin([(1, []), (0, []), (-1, [])]) == 1.5


def test_run_directory_is_screened_and_its_best_rule_is_searched(tmp_path, capsys):
    runs_path = simulation.write_runs(tmp_path)
    options = {"model": "simulated", "judge": "simulated", "plugin": simulation.PLUGIN}
    si2ca.curate(
        f"simulated:{runs_path},count=60", strategy="full", out=tmp_path / "full", **options
    )
    assert cli.run_command_line(["screen", str(tmp_path / "full")]) == 0
    assert "This is a proxy" in capsys.readouterr().out
    best = screen(tmp_path / "full").rules[0].strategy
    assert "failures>=1" in best
    result = simulation.run_simulated_search(
        runs_path, tmp_path / "s", "count=10", logs=tmp_path / "full", cycles=1
    )
    assert best in [arm.strategy for arm in result.selection if arm.origin == "logs"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (make_dataset_row(()) | {"self_judgement_log": "[{"}, "a.jsonl:1: self_judgement_log"),
        (make_dataset_row((1,), "standard"), "no episode of `full`"),
        (make_dataset_row(()), "never preferred a candidate"),
    ],
)
def test_unusable_logs_raise_bad_input_with_the_reason(tmp_path, row, message):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    with pytest.raises(BadInput, match=message):
        screen(tmp_path / "a.jsonl")
