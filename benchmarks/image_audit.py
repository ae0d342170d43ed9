"""The default image audit beside AutoAttack: survivors and passes.

    python benchmarks/image_audit.py REFERENCE           against the folder's stored verdicts
    python benchmarks/image_audit.py REFERENCE --small   against AutoAttack run on small models

--small needs `pip install ".[benchmarks]"`. It keeps its weights and verdicts in --cache.
"""

import argparse
import json
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autoattack_peer import Counted, run_autoattack
from small_models import RECIPES, load_images, trained
from torch import Tensor, nn

import sapper

SMALL_IMAGES = 500
COLUMNS = (
    "Model",
    "Threat",
    "AutoAttack",
    "sapper",
    "Missed",
    "Passes",
    "Fewer",
    "Time",
    "Findings",
)
Case = tuple[str, nn.Module, tuple[Tensor, Tensor], dict[str, Any]]


def stored_cases(reference: Path) -> Iterator[Case]:
    factories = runpy.run_path(str(reference / "nets.py"))
    for file in sorted(reference.glob("autoattack/*.json")):
        verdict = json.loads(file.read_text())
        if verdict["norm"] != "l1":
            name = verdict["model"]
            yield (
                name,
                factories[name](),
                load_images(reference, name.split("_")[0], "test"),
                verdict,
            )


def small_cases(reference: Path, cache: Path) -> Iterator[Case]:
    for name, recipe in RECIPES.items():
        model = trained(name, reference, cache)
        images, labels = (x[:SMALL_IMAGES] for x in load_images(reference, recipe.data, "test"))
        for norm, eps in recipe.threats:
            file = cache / f"{name}-{norm}.json"
            if not file.exists():
                file.write_text(json.dumps(run_autoattack(model, images / 255, labels, norm, eps)))
            yield name, model, (images, labels), json.loads(file.read_text())


def compare(
    name: str, model: nn.Module, data: tuple[Tensor, Tensor], peer: dict[str, Any]
) -> tuple:
    counted = Counted(model)
    report = sapper.audit_image(
        counted, data, norm=peer["norm"], eps=peer["eps"], limit=peer["images"], progress=False
    )
    outcomes = zip(report.records(), peer["survivors"], strict=True)
    passes = sum(counted.passes.values())
    return (
        name,
        f"{peer['norm']} {peer['eps']}",
        peer["robust"],
        report.outcomes.held,
        sum(sample.outcome == "held" and survived == "0" for sample, survived in outcomes),
        f"{passes:,}",
        f"{(peer['forward'] + peer['backward']) / passes:.0f}x",
        f"{report.cost.seconds:.1f} s",
        ", ".join(finding.code for finding in report.findings),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("reference", type=Path)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--cache", type=Path, default=Path("runs/benchmark-cache"))
    args = parser.parse_args()
    cases = small_cases(args.reference, args.cache) if args.small else stored_cases(args.reference)
    print("", *COLUMNS, "", sep=" | ")
    for case in cases:
        print("", *compare(*case), "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
