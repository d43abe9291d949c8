"""The built-in judges."""

from si2ca.core.hookspecs import hookimpl
from si2ca.core.interfaces.plugin import Plugin


@hookimpl
def si2ca_judges() -> dict[str, type[Plugin]]:
    """Return the built-in judge classes by spec name."""
    from si2ca._plugins.judges.baselines import ExampleJudge, MajorityJudge, RandomJudge
    from si2ca._plugins.judges.consensus import ConsensusJudge
    from si2ca._plugins.judges.expected_score import ExpectedJudge
    from si2ca._plugins.judges.likelihood import LikelihoodJudge
    from si2ca._plugins.judges.pairwise import PairwiseJudge
    from si2ca._plugins.judges.pairwise_token import PairwiseTokenJudge
    from si2ca._plugins.judges.rubric import RubricJudge
    from si2ca._plugins.judges.similarity import SimilarityJudge

    return {
        "rubric": RubricJudge,
        "expected": ExpectedJudge,
        "pairwise": PairwiseJudge,
        "pairwise-token": PairwiseTokenJudge,
        "likelihood": LikelihoodJudge,
        "tests": ExampleJudge,
        "consensus": ConsensusJudge,
        "majority": MajorityJudge,
        "similarity": SimilarityJudge,
        "random": RandomJudge,
    }
