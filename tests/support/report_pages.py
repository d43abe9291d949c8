"""Stores synthetic runs for report tests, and reads tables from their pages."""

from si2ca import Reply
from si2ca.core.formats.export_filter import RETRIES_METADATA_KEY
from si2ca.core.interfaces.episode import Arm, Candidate, Episode, Outcome, Turn
from si2ca.core.interfaces.strategy import Progress
from si2ca.core.store import Store

INJECTION_PAYLOAD = (
    "</script></style></title></svg>\"'><img src=x onerror=alert(1)><script>alert(2)</script>"
    '" onmouseover="alert(3) {{ 7 * 7 }} $\\frac{$ &amp; 数'
)
CELL_TEXTS_SCRIPT = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"


def get_table_rows(page, selector):
    return page.eval_on_selector_all(f"{selector} tbody tr", CELL_TEXTS_SCRIPT)


def store_run(run_directory, run_episodes=(), command="import", result=None):
    with Store(run_directory, write=True) as store:
        store.put_metadata(
            "settings",
            {
                "command": command,
                "model": INJECTION_PAYLOAD,
                INJECTION_PAYLOAD: [INJECTION_PAYLOAD],
            },
        )
        store.put_metadata(RETRIES_METADATA_KEY, len(getattr(result, "yield_curve", ())) > 0)
        if result:
            store.put_metadata("result", result.model_dump(mode="json", exclude={"report"}))
        for episode in run_episodes:
            store.put_episode(episode)
    return run_directory


def make_episode(task_id, episode_turns=(), strategy="standard", **fields):
    arm = Arm(model="m", strategy=strategy, judge="rubric")
    defaults = {"seed": 0, "status": "submitted", "turns": len(episode_turns)}
    return Episode(
        outcome=Outcome(arm=arm, task_id=str(task_id), **defaults | fields), turns=episode_turns
    )


def make_turn(message, command=None):
    candidate = Candidate(reply=Reply(message=message), command=command)
    return Turn(at=Progress(), candidates=[candidate], winner=0, decision="single_candidate")
