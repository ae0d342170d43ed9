"""Image audits beside AutoAttack: survivors, passes and time.

    python benchmarks/image_audit.py REFERENCE [GROUP ...]

    stored     the default audit against the folder's stored verdicts (the default group)
    small      the same on small models that are trained here, with AutoAttack run beside
    masked     the same on one model behind each of several layers that hide its gradient
    imagenet   the same on two ImageNet models, against AutoAttack's two APGD stages
    standard   --preset standard against the stored verdicts
    race       --preset standard and pyautoattack, timed side by side

All but `stored` and `standard` need `pip install ".[benchmarks]"`. Weights and the peer's verdicts
are kept in --cache.
"""

import argparse
import json
import runpy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from autoattack_peer import Counted, radius, run_autoattack, verdict
from masks import masked, survive_jpeg_bpda
from small_models import RECIPES, load_images, trained
from torch import Tensor, nn

import sapper

SMALL_IMAGES, RACE_IMAGES, PHOTOS = 500, 100, 32
# Radii at which about half of the photos survive.
PHOTO_MODELS = {
    "resnet18.a1_in1k": "0.15/255",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k": "0.2/255",
}
COLUMNS = "Model, Threat, Images, Peer, sapper, Missed, Passes, Fewer, Time, Peer's time, Findings"


@dataclass(frozen=True)
class Case:
    name: str
    model: nn.Module
    data: tuple[Tensor, Tensor]
    peer: Callable[[], dict[str, Any]]
    preset: str = "fast"


def cached(file: Path, compute: Callable[[], dict[str, Any]]) -> Callable[[], dict[str, Any]]:
    def read() -> dict[str, Any]:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(compute()))
        return json.loads(file.read_text()) | {"seconds": None}  # from another sitting

    return read


def stored(reference: Path, cache: Path) -> Iterator[Case]:
    factories = runpy.run_path(str(reference / "nets.py"))
    for file in sorted(reference.glob("autoattack/*.json")):
        peer = json.loads(file.read_text())
        data = load_images(reference, peer["model"].split("_")[0], "test")
        model = factories[peer["model"]]().requires_grad_(False)
        yield Case(file.stem, model, tuple(x[: peer["images"]] for x in data), peer.copy)


def small(reference: Path, cache: Path) -> Iterator[Case]:
    for name, recipe in RECIPES.items():
        model = trained(name, reference, cache)
        images, labels = (x[:SMALL_IMAGES] for x in load_images(reference, recipe.data, "test"))
        for norm, eps in recipe.threats:
            peer = partial(run_autoattack, model, images / 255, labels, norm, eps)
            file = cache / f"{name}-{norm}.json"
            yield Case(file.stem, model, (images, labels), cached(file, peer))


def behind_masks(reference: Path, cache: Path) -> Iterator[Case]:
    """The peer is AutoAttack on the bare model, or BPDA by hand for JPEG."""
    bare = next(case for case in stored(reference, cache) if case.name == "cifar10_resnet2b-linf")
    (images, labels), eps = bare.data, bare.peer()["eps"]

    def by_hand() -> dict[str, Any]:
        survivors = survive_jpeg_bpda(bare.model, images / 255, labels, radius(eps))
        return verdict(survivors, "linf", eps)

    for name, model in masked(bare.model).items():
        peer = cached(cache / "jpeg-bpda.json", by_hand) if "JPEG" in name else bare.peer
        yield Case(name, model, bare.data, peer)


def imagenet(reference: Path, cache: Path) -> Iterator[Case]:
    from imagenet_photos import photo_case

    for name, eps in PHOTO_MODELS.items():
        model, data = photo_case(name, reference, PHOTOS)
        stages = ["apgd-ce", "apgd-t"]
        peer = partial(run_autoattack, model, *data, "linf", eps, stages=stages, batch_size=4)
        yield Case(name, model, data, cached(cache / f"{name}-linf.json", peer))


def standard(reference: Path, cache: Path) -> Iterator[Case]:
    return (replace(case, preset="standard") for case in stored(reference, cache))


def race(reference: Path, cache: Path) -> Iterator[Case]:
    for case in standard(reference, cache):
        images, labels = (x[:RACE_IMAGES] for x in case.data)
        norm, eps = case.peer()["norm"], case.peer()["eps"]
        yield replace(
            case, peer=partial(run_autoattack, case.model, images / 255, labels, norm, eps)
        )


GROUPS = {
    "stored": stored,
    "small": small,
    "masked": behind_masks,
    "imagenet": imagenet,
    "standard": standard,
    "race": race,
}


def compare(case: Case, limit: int | None) -> tuple:
    peer, counted = case.peer(), Counted(case.model)
    survivors = peer["survivors"][:limit]
    options = {"norm": peer["norm"], "eps": peer["eps"], "limit": len(survivors)}
    started = time.perf_counter()
    report = sapper.audit_image(counted, case.data, preset=case.preset, progress=False, **options)
    seconds, passes = time.perf_counter() - started, sum(counted.passes.values())
    outcomes = zip(report.records(), survivors, strict=True)
    whole = "forward" in peer and len(survivors) == peer["images"]
    return (
        case.name,
        f"{peer['norm']} {peer['eps']}",
        len(survivors),
        survivors.count("1"),
        report.outcomes.held,
        sum(sample.outcome == "held" and survived == "0" for sample, survived in outcomes),
        f"{passes:,}",
        f"{(peer['forward'] + peer['backward']) / passes:.1f}x" if whole else "",
        f"{seconds:.1f} s",
        f"{peer['seconds']:.1f} s" if whole and peer.get("seconds") else "",
        ", ".join(finding.code for finding in report.findings),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("reference", type=Path)
    parser.add_argument("groups", nargs="*", default="stored", choices=GROUPS, metavar="GROUP")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    parser.add_argument("--limit", type=int, help="compare on the first images alone")
    parser.add_argument("--cache", type=Path, default=Path("runs/benchmark-cache"))
    args = parser.parse_args()
    print("", *COLUMNS.split(", "), "", sep=" | ")
    for group in [args.groups] if isinstance(args.groups, str) else args.groups:
        for case in GROUPS[group](args.reference, args.cache):
            if any(part in case.name for part in args.only):
                print("", *compare(case, args.limit), "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
