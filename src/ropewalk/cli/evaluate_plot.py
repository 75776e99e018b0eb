"""The results of `ropewalk eval` as a chart."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

from ropewalk.cli.evaluate_report import TITLES, Report, depth_labels
from ropewalk.cli.output import plot_text
from ropewalk.evaluation.comparison import KEPT_SHARE
from ropewalk.evaluation.tasks import TASKS

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw(drawing: "Figure", report: Report) -> None:
    """Above, perplexity by position and each task by length. Below, a map of depth against length for each method."""
    scores = report.comparison.scores
    tasks = list(scores[0].tasks)
    mapped = [task for task in tasks if TASKS[task].local]
    drawing.set_size_inches(max(12, 0.42 * len(scores) * len(report.trial.documents) + 2), 4.2 + 2 * len(mapped))
    halves = drawing.add_gridspec(2, 1, height_ratios=(3.8, 2 * len(mapped)))
    above, below = drawing.add_subfigure(halves[0]), drawing.add_subfigure(halves[1])
    by_position, *by_length = above.subplots(1, 1 + len(tasks), width_ratios=[1.4] + [1] * len(tasks))
    _perplexity(by_position, report)
    for axes, task in zip(by_length, tasks, strict=True):
        _by_length(axes, report, task)
    labels = {label: line for axes in above.axes for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    above.legend(labels.values(), labels, loc="outside lower center", ncols=min(len(labels), 7))
    grid = below.subplots(len(mapped), len(scores), squeeze=False, sharex=True, sharey="row")
    for row, task in zip(grid, mapped, strict=True):
        for axes, score in zip(row, scores, strict=True):
            _by_depth(axes, {length: one.by_depth for length, one in score.tasks[task].items()})
            axes.set_title(f"{TITLES[task]} (%), {score.method}")
        row[0].set_ylabel("depth")
    below.supxlabel("length", fontsize="medium")
    drawing.suptitle(plot_text(report.title), x=0.01, ha="left", fontweight="bold")


def _perplexity(axes: Any, report: Report) -> None:
    from matplotlib.ticker import LogFormatter

    trial = report.trial
    middles = [(start + stop) / 2 for start, stop in pairwise(trial.edges)]
    for score in report.comparison.scores:
        axes.plot(middles, score.perplexity_by_bucket, marker="o", markersize=4, label=score.method)
    if trial.trained_length < len(trial.text):
        axes.axvline(trial.trained_length, color="grey", linestyle=":", label="trained length")
    axes.set(title="Perplexity (lower is better)", xlabel="position", yscale="log", xlim=(0, len(trial.text)))
    axes.yaxis.set_major_formatter(LogFormatter())
    axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))


def _by_length(axes: Any, report: Report, task: str) -> None:
    from matplotlib.ticker import PercentFormatter

    lengths, comparison = list(report.trial.documents), report.comparison
    for score in comparison.scores:
        found = score.tasks[task].values()
        means, errors = [one.score for one in found], [one.error for one in found]
        axes.errorbar(range(len(lengths)), means, errors, marker="o", markersize=4, elinewidth=0.6, capsize=2)
    if task in comparison.doable:
        label = f"{KEPT_SHARE:.0%} of the model's own score"
        axes.axhline(KEPT_SHARE * comparison.own[task].score, color="grey", linestyle="--", label=label)
    elif comparison.own:
        axes.text(0.5, 0.95, "not clearly above chance\neven when unchanged", ha="center", va="top", color="grey",
                  transform=axes.transAxes)  # fmt: skip
    axes.set(title=TITLES[task], xlabel="length", ylim=(-0.03, 1.03))
    _length_ticks(axes, lengths)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _by_depth(axes: Any, by_length: dict[int, list[float]]) -> None:
    cells = list(zip(*by_length.values(), strict=True))
    axes.imshow(cells, vmin=0, vmax=1, cmap="Blues", aspect="auto")
    for depth, row in enumerate(cells):
        for column, share in enumerate(row):
            color = "white" if share > 0.55 else "black"
            axes.text(column, depth, f"{100 * share:.0f}", ha="center", va="center", color=color, fontsize="small")
    _length_ticks(axes, list(by_length))
    axes.set_yticks(range(len(cells)), depth_labels(len(cells)))
    axes.grid(visible=False)


def _length_ticks(axes: Any, lengths: list[int]) -> None:
    axes.set_xticks(range(len(lengths)), [str(n) if n % 1024 else f"{n // 1024}k" for n in lengths])
