from si2ca.core.tasks.deduplication import get_problem_id, shuffle_by_problem

TASK_IDS = [f"mbpp{number}_{variant}" for variant in "ab" for number in range(1, 7)]


def test_variants_of_a_problem_are_grouped_in_input_order():
    groups = shuffle_by_problem(TASK_IDS, get_problem_id, seed=0)
    assert groups == {str(number): [f"mbpp{number}_a", f"mbpp{number}_b"] for number in range(1, 7)}


def test_problem_order_matches_the_released_splits():
    """A different order would move held-out problems into training when a run is resumed."""
    assert "".join(shuffle_by_problem(TASK_IDS, get_problem_id, seed=0)) == "342615"
    assert "".join(shuffle_by_problem(TASK_IDS, get_problem_id, 0, salt="validation")) == "163245"
