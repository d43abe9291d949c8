"""The result class of each command that stores its result in a run directory."""

from si2ca._search.results import SearchResult
from si2ca.commands.compete import CompeteResult
from si2ca.commands.curate import CurateResult
from si2ca.commands.evaluate import EvalResult
from si2ca.commands.improve import ImproveResult
from si2ca.commands.train import TrainResult
from si2ca.core.runs.options import Result

RESULT_TYPES: dict[str, type[Result]] = {
    "curate": CurateResult,
    "search": SearchResult,
    "compete": CompeteResult,
    "train": TrainResult,
    "eval": EvalResult,
    "improve": ImproveResult,
}
