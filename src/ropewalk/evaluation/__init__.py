"""What `ropewalk eval` measures: how well a model predicts a long text, and how much of that text it can use."""

from ropewalk import extras

extras.require("hf", "torch", "transformers")

from ropewalk.evaluation.comparison import Comparison, Score, TaskScore, compare, extended_copy  # noqa: E402
from ropewalk.evaluation.documents import Document, Trial  # noqa: E402
from ropewalk.evaluation.scoring import answers, losses, perplexity, standard_error  # noqa: E402

__all__ = [
    "Comparison",
    "Document",
    "Score",
    "TaskScore",
    "Trial",
    "answers",
    "compare",
    "extended_copy",
    "losses",
    "perplexity",
    "standard_error",
]
