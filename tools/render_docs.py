#!/usr/bin/env python
"""Render the model cards, and the manual's accuracy tables, from once_d2/model_zoo/models.toml.

In a page, the text between `<!-- render: NAME [ARGUMENT] -->` and `<!-- end -->` is replaced.
"""

import argparse
import re
import sys
import tomllib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from tabulate import tabulate

from once_d2 import model_zoo

type Entry = dict[str, Any]

ROOT = Path(__file__).resolve().parents[1]
ZOO_DIRECTORY = ROOT / "once_d2/model_zoo"
MODELS: dict[str, Entry] = tomllib.loads((ZOO_DIRECTORY / "models.toml").read_text("utf-8"))
BASELINE = "OWL-ViT B/32"
TASK_GROUPS = {
    "validation": [
        "braille",
        "game_candy_crush",
        "logos",
        "power_insulators",
        "rendered_pylons",
        "sar_ships",
        "sonar_debris",
        "toy_figures",
        "wildfire_smoke",
    ],
    "domains": ["bccd", "raccoon", "aquarium", "aerial"],
    "everyday": ["voc", "coco"],
}
_BLOCK = re.compile(r"(<!-- render: (\w+) ?(\S*) -->\n).*?(<!-- end -->)", re.DOTALL)
_TERMS = """The weights file holds what was trained, and statistics of the features. The pretrained backbone is
downloaded separately, under Apache 2.0. COCO is by Lin et al. (2014): its labels are CC BY 4.0, and its images are
under their Flickr terms."""


def format_table(rows: Iterable[Sequence[object]], headers: Sequence[str]) -> str:
    return tabulate(list(rows), headers, "github", disable_numparse=True)


def format_results(label_header: str, results: Iterable[tuple[str, Entry]], tasks: Sequence[str]) -> str:
    """One row for each (label, result) that has all of `tasks`. Empty if there is none."""
    rows = []
    for label, result in results:
        if set(tasks) <= result["ap"].keys():
            values = [result["ap"][task] for task in tasks]
            values += [fmean(values)] * (len(tasks) > 2)
            seeds = ", ".join(map(str, result.get("seeds", (0, 1))))
            rows.append([label, result["shots"], seeds, *(f"{value:.1f}" for value in values)])
    return format_table(rows, [label_header, "Shots", "Seeds", *tasks, *["mean"] * (len(tasks) > 2)]) if rows else ""


def render_accuracy(group: str) -> str:
    results = [(f"`{name}`", result) for name, model in MODELS.items() for result in model.get("results", ())]
    return format_results("Model", results, TASK_GROUPS[group])


def render_ablations(name: str) -> str:
    ablations = MODELS[name]["ablations"]
    return format_results("Variant", [(each["variant"], each) for each in ablations], list(ablations[0]["ap"]))


def render_shots(name: str) -> str:
    """A single-task model's results and ablations, with a column for each number of shots."""
    by_variant: dict[str, dict[int, float]] = {}
    for result in MODELS[name]["results"] + MODELS[name]["ablations"]:
        (by_variant.setdefault(result.get("variant", "unchanged"), {})[result["shots"]],) = result["ap"].values()
    headers = ["Variant", *(f"{shots}-shot" for shots in by_variant["unchanged"])]
    return format_table(([variant, *by_shots.values()] for variant, by_shots in by_variant.items()), headers)


def render_models(_: str) -> str:
    rows = (
        [f"[`{name}`](../once_d2/model_zoo/cards/{name}.md)", model["trained_on"], model["purpose"]]
        for name, model in MODELS.items()
        if name != BASELINE
    )
    return format_table(rows, ["Model", "Trained on", "Use it for"])


def render_headline(name: str) -> str:
    tasks = TASK_GROUPS["domains"]
    own, baseline = (
        next(
            fmean(map(each["ap"].get, tasks))
            for each in MODELS[key]["results"]
            if tasks[0] in each["ap"] and each["shots"] == 10
        )
        for key in (name, BASELINE)
    )
    return (
        f"From 10 boxes a class it scores **{own:.1f} AP against OWL-ViT's {baseline:.1f}** on four domains\n"
        "that it was not trained on; its box calibration was tuned on them ([method](docs/results.md))."
    )


def render_card(name: str) -> str:
    model, cfg = MODELS[name], model_zoo.get_config(name)
    suffix = "".join(f" \\\n    {line}" for line in model.get("overrides", "").splitlines())
    commands = "\n".join(f"./run python tools/train_net.py --config-file configs/{c}.yaml" for c in model["configs"])
    results = [(f"`{name}`", result) for result in model.get("results", ())]
    tables = [format_results("Model", results, tasks) for tasks in TASK_GROUPS.values()]
    if results and not any(tables):
        tables = [format_results("Model", results, list(results[0][1]["ap"]))]
    accuracy = "Box AP, by [this method](../../../docs/results.md#how-accuracy-is-measured)."
    sections = [
        f"<!-- Rendered from ../models.toml by tools/render_docs.py. -->\n# {name}",
        f"{model['summary']}\nIts default threshold is {cfg.MODEL.ONCE.SCORE_THRESH}.",
        f"## Data\n\n{model['data']}",
        f"## Training\n\n```sh\nexport DETECTRON2_DATASETS=/data\n{commands}{suffix}\n```\n\n{model['training']}",
        *([f"## Accuracy\n\n{accuracy}", *filter(None, tables)] if results else []),
        f"## Limitations\n\n{model['limitations']}",
        f"## Terms\n\n{_TERMS}",
    ]
    return "\n\n".join(sections) + "\n"


RENDERERS: dict[str, Callable[[str], str]] = {
    "ablations": render_ablations,
    "accuracy": render_accuracy,
    "headline": render_headline,
    "models": render_models,
    "shots": render_shots,
}


def render_pages() -> dict[Path, str]:
    """The expected text of each card and each page of the manual."""
    pages = {ZOO_DIRECTORY / f"cards/{name}.md": render_card(name) for name in model_zoo.list_models()}
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        pages[path] = _BLOCK.sub(lambda m: f"{m[1]}{RENDERERS[m[2]](m[3])}\n{m[4]}", path.read_text("utf-8"))
    return pages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a page is out of date")
    args = parser.parse_args()
    stale = {
        path: text for path, text in render_pages().items() if not path.exists() or path.read_text("utf-8") != text
    }
    if stale and args.check:
        sys.exit(f"Run tools/render_docs.py to update {', '.join(map(str, stale))}.")
    for path, text in stale.items():
        path.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
