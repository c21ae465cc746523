"""A protocol's results as JSON, Markdown tables and a plot."""

import io
import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tabulate import tabulate

from once_d2.evaluation.metrics import METRICS, Metrics
from once_d2.utils.files import write_atomically

from .experiments import Run

Row = dict[str, Any]  # One method at one number of shots and of added classes, over all seeds.

_SUFFIX = ".results.json"


def write_report(directory: Path, method: str, runs: Iterable[Run], settings: Mapping[str, object]) -> str:
    """Replace the results of `method` in `directory`, rewrite the report on all methods, and return its main table."""
    by_row = defaultdict(list)
    for run in runs:
        by_row[run.shots, len(run.added)].append(run)
    content = {"settings": settings, "rows": [_make_row(method, row_runs) for row_runs in by_row.values()]}
    write_atomically(
        directory / f"{quote(method, ' ()')}{_SUFFIX}", json.dumps(content, indent=1, allow_nan=False).encode()
    )

    rows = [row for path in sorted(directory.glob(f"*{_SUFFIX}")) for row in json.loads(path.read_bytes())["rows"]]
    rows.sort(key=lambda row: row["shots"])
    tables = {
        "AP and AR": _format_main_table(rows),
        "By size": _format_size_table(rows),
        "By class": _format_class_table(rows),
    }
    sections = ["Percent: the mean over seeds, ± their standard deviation."]
    if any("seen" in row["groups"] for row in rows):
        sections.append("Seen classes were added from the support set, but the model was also trained on them.")
    sections += [f"## {title}\n\n{table}" for title, table in tables.items()]
    write_atomically(directory / "tables.md", ("\n\n".join(sections) + "\n").encode())
    if len({(row["method"], row["shots"]) for row in rows}) < len(rows):
        write_atomically(directory / "figure.png", _plot_curves(rows))
    return tables["AP and AR"]


def _make_row(method: str, runs: Sequence[Run]) -> Row:
    return {
        "method": method,
        "shots": runs[0].shots,
        "added": len(runs[0].added),
        "seen": runs[0].seen,
        "seeds": [run.seed for run in runs],
        "groups": _summarize_seeds([run.result.compute_group_means(run.added, run.seen) for run in runs]),
        "classes": _summarize_seeds([run.result.by_class for run in runs]),
    }


def _summarize_seeds(seeds: Sequence[Mapping[str, Metrics]]) -> dict[str, dict[str, Any]]:
    def summarize_values(values: list[float]) -> dict[str, Any] | None:
        if any(map(math.isnan, values)):
            return None
        spread = statistics.stdev(values) if len(values) > 1 else None
        return {"mean": statistics.fmean(values), "spread": spread, "by_seed": values}

    common_keys = [key for key in seeds[0] if all(key in seed for seed in seeds)]
    return {
        key: {metric: summarize_values([seed[key][metric] for seed in seeds]) for metric in METRICS}
        for key in common_keys
    }


def _format_main_table(rows: Sequence[Row]) -> str:
    groups = [group for group in ("novel", "seen", "base", "all") if any(group in row["groups"] for row in rows)]
    columns = [(group, metric) for group in groups for metric in ("AP", "AR")]
    body = [
        [*_format_keys(row), *(_format_cell(row["groups"].get(group, {}).get(m)) for group, m in columns)]
        for row in rows
    ]
    return _format_table(body, [*_KEY_HEADERS, *(f"{group.title()} {metric}" for group, metric in columns)])


def _format_size_table(rows: Sequence[Row]) -> str:
    body = [
        [*_format_keys(row), group, *map(_format_cell, metrics.values())]
        for row in rows
        for group, metrics in row["groups"].items()
    ]
    return _format_table(body, [*_KEY_HEADERS, "Classes", *METRICS])


def _format_class_table(rows: Sequence[Row]) -> str:
    last = {(row["method"], row["shots"]): row for row in rows}.values()
    body = [
        [*_format_keys(row), _escape_markdown(name), _format_cell(metrics["AP"]), _format_cell(metrics["AR"])]
        for row in last
        for name, metrics in row["classes"].items()
    ]
    return _format_table(body, [*_KEY_HEADERS, "Class", "AP", "AR"])


_KEY_HEADERS = ["Shots", "Method", "Added"]


def _format_keys(row: Row) -> list[str]:
    return [str(row["shots"]), _escape_markdown(row["method"]), str(row["added"])]


def _format_cell(summary: Mapping[str, Any] | None) -> str:
    if summary is None:
        return "-"
    return f"{summary['mean']:.1f}" + ("" if summary["spread"] is None else f" ± {summary['spread']:.1f}")


def _format_table(body: list[list[str]], headers: list[str]) -> str:
    return tabulate(body, headers, "github", disable_numparse=True)


def _escape_markdown(text: str) -> str:
    """Markdown leaves an underscore inside a word alone."""
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _plot_curves(rows: Sequence[Row]) -> bytes:
    """AP and AR of all the classes known so far, against how many were added."""
    curves = defaultdict(list)
    for row in rows:
        *_, metrics = row["groups"].values()  # "all", or else the only group.
        curves[f"{row['method']}, {row['shots']}-shot"].append((row["added"], metrics))
    with rc_context({"text.parse_math": False}):
        figure = Figure((9, 3.8), layout="constrained")
        for axes, metric in zip(figure.subplots(1, 2), ("AP", "AR"), strict=True):
            for label, points in curves.items():
                added, summaries = zip(*((count, each[metric]) for count, each in points), strict=True)
                means, spreads = [each["mean"] for each in summaries], [each["spread"] or 0 for each in summaries]
                axes.errorbar(added, means, spreads, marker="o", label=label)
            axes.set(xlabel="Classes added", ylabel=f"{metric} of all known classes", ylim=(0, None))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
        figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()
