"""Fine-tunes SmolLM2-135M on three teachers' union curriculum, and measures its held-out gain.

The teachers are recorded answers to MBPP's tasks 11 to 510. `--split validation` evaluates on tasks
511 to 600, and is for choosing `--trainer`. `--split test` evaluates on tasks from 601, without the
duplicates of training and validation tasks. A full run takes about an hour on one core and is
resumable; `--quick` is a smoke test.

    python benchmarks/students.py [--quick] [--split validation] [--out runs/students]
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import si2ca
from si2ca.cli.output import format_difference, format_rate, print_line, print_table
from si2ca.cli.progress import show_progress
from si2ca.core.metrics.pass_at_k import compute_pass_at_k, compute_pass_at_k_gain
from si2ca.core.plugin_loading.registry import Registry
from si2ca.core.store import Store
from si2ca.core.training.contamination import find_overlap

TEACHERS = ("gpt-3.5-turbo-0613", "starcoder", "codellama")
TRAINING_IDS = range(11, 511)
VALIDATION_IDS = range(511, 601)
TEST_IDS = range(601, 975)
SAMPLES_PER_TASK = 4


class GradedSample(NamedTuple):
    passed: bool
    is_truncated: bool


def train_student(arguments):
    """Run the teachers' competition, and return the result of training on its union curriculum."""
    competition = si2ca.compete(
        arguments.source,
        teacher=[f"replay:{arguments.data}/solutions/mbpp_{name}.jsonl.gz" for name in TEACHERS],
        only=[str(task_id) for task_id in TRAINING_IDS[: 4 if arguments.quick else None]],
        mode="answer",
        out=arguments.out / "teachers",
    )
    return si2ca.train(
        arguments.trainer,
        competition.curricula["union"].path,
        model=arguments.model,
        validation_share=0,
        out=arguments.out / "student",
    )


def list_held_out_tasks(arguments):
    """Return the split's tasks, without those that duplicate a task of an earlier split."""
    source = Registry().create_plugin(si2ca.TaskSource, arguments.source)
    tasks = {int(task.id): task for task in source.tasks()}
    ids = VALIDATION_IDS if arguments.split == "validation" else TEST_IDS
    candidates = [tasks[task_id] for task_id in ids[: arguments.tasks]]
    earlier_tasks = [tasks[task_id] for task_id in range(TRAINING_IDS.start, ids.start)]
    duplicates = find_overlap(candidates, earlier_tasks)
    print_line(f"Excluded {len(duplicates)} of {len(candidates)} tasks as duplicates")
    return [task for task in candidates if task.id not in duplicates]


def sample_replies(name, model, tasks, arguments):
    """Evaluate a model, and return its run directory."""
    output_directory = arguments.out / f"{arguments.split}-{name}"
    si2ca.eval(
        arguments.source,
        model=model,
        only=[task.id for task in tasks],
        samples=SAMPLES_PER_TASK,
        base="none",
        skip_seen=True,
        mode="answer",
        max_tokens=16 if arguments.quick else 256,
        workers=64,
        out=output_directory,
    )
    return output_directory


def grade_replies(run_directory, tasks):
    """Return each task's samples. Unlike in `eval`, a truncated reply's code block is graded."""
    task_ids = {task.id for task in tasks}
    with Store(run_directory) as store:
        replies = [
            (outcome.task_id, store.episode(outcome).turns[0].candidates[0].reply)
            for outcome in store.outcomes()
            if outcome.task_id in task_ids
        ]
    with si2ca.ExecutionReward(tasks=tasks) as reward:
        rewards = reward(
            completions=[reply.message.content for _, reply in replies],
            task_id=[task_id for task_id, _ in replies],
        )
    samples = defaultdict(list)
    for (task_id, reply), value in zip(replies, rewards, strict=True):
        if value is not None:
            samples[task_id].append(GradedSample(value == 1, reply.is_truncated))
    return samples


def print_comparison(base_samples, student_samples):
    """Print the pass rates and the gain, under both treatments of truncated replies."""
    samples_by_model = {"base": base_samples, "student": student_samples}
    for name, samples in samples_by_model.items():
        truncated = [sample.is_truncated for group in samples.values() for sample in group]
        counts = f"{len(samples)} tasks, {len(truncated)} samples"
        print_line(f"{name}: {counts}, {fmean(truncated):.1%} truncated")
    rows = []
    for rule, grades_truncated in (("graded", True), ("failed, as in eval", False)):
        base, student = (
            {
                task_id: [
                    sample.passed and (grades_truncated or not sample.is_truncated)
                    for sample in group
                ]
                for task_id, group in samples.items()
            }
            for samples in samples_by_model.values()
        )
        for k in (1, SAMPLES_PER_TASK):
            rates = (format_rate(compute_pass_at_k(results, k)) for results in (base, student))
            rows.append(
                [rule, k, *rates, format_difference(compute_pass_at_k_gain(student, base, k))]
            )
    print_table(
        ["truncated replies", ">k", ">base pass@k", ">student pass@k", ">paired gain (95%)"], rows
    )


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--out", type=Path)
    parser.add_argument("--model", default="local:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trainer", default="sft:epochs=3,learning_rate=5e-4,checkpoint_steps=8")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--tasks", type=int, help="Use the split's first N tasks.")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    arguments.out = arguments.out or Path("runs", "students" + "-quick" * arguments.quick)
    arguments.source = f"mbpp:{arguments.data}/mbpp/mbpp.jsonl"
    if arguments.quick:
        arguments.trainer, arguments.tasks = "sft:steps=1,batch=2", 2
    return arguments


def main():
    arguments = parse_arguments()
    with show_progress():
        student = train_student(arguments)
        print_line(f"Trained on {student.examples} rows for {student.steps} steps")
        tasks = list_held_out_tasks(arguments)
        samples = [
            grade_replies(sample_replies(name, model, tasks, arguments), tasks)
            for name, model in (("base", arguments.model), ("student", student.model))
        ]
    print_comparison(*samples)


if __name__ == "__main__":
    main()
