"""C&W and FMN beside foolbox at equal steps: the median distance, where less is stronger.

    python benchmarks/minimum_norm.py REFERENCE

It needs `pip install ".[benchmarks]"`.
"""

import argparse
import runpy
import time
from pathlib import Path

import foolbox
import torch
from foolbox import attacks
from small_models import load_images

import sapper

ORDERS = {"linf": torch.inf, "l2": 2, "l1": 1}
FMN_STEPS, CW_STEPS = 100, 200
FMN = {"l2": attacks.L2FMNAttack, "linf": attacks.LInfFMNAttack, "l1": attacks.L1FMNAttack}
# Foolbox's FMN depends much on its stride, so it gets the best of several.
STRIDES = (0.1, 0.3, 1, 3, 10, 30)
PEERS = [("cw", "l2", CW_STEPS, [attacks.L2CarliniWagnerAttack(steps=CW_STEPS)])] + [
    ("fmn", norm, FMN_STEPS, [attack(steps=FMN_STEPS, max_stepsize=size) for size in STRIDES])
    for norm, attack in FMN.items()
]


def run_peer(peer, model, images, labels, norm: str) -> tuple[float, float]:
    """The median distance, and the seconds taken."""
    started = time.perf_counter()
    found, _, met = peer(foolbox.PyTorchModel(model, (0, 1)), images, labels, epsilons=None)
    distances = (found - images).flatten(1).norm(ORDERS[norm], 1).where(met, torch.inf)
    return float(distances.median()), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--models", nargs="+", default=["cifar10_resnet2b", "mnist_certified"])
    parser.add_argument("--limit", type=int, default=200)
    args = parser.parse_args()
    factories = runpy.run_path(str(args.reference / "nets.py"))
    print(" | Model | Attack | Steps | Foolbox | sapper | Foolbox's time | sapper's time |")
    for name in args.models:
        model = factories[name]().requires_grad_(False)
        images, labels = load_images(args.reference, name.split("_")[0], "test")
        images, labels = images[: args.limit] / 255, labels[: args.limit]
        right = model(images).argmax(1) == labels
        images, labels = images[right], labels[right]
        for attack, norm, steps, peers in PEERS:
            theirs, their_time = min(run_peer(peer, model, images, labels, norm) for peer in peers)
            options = {"attack": attack, "norm": norm, "steps": steps, "progress": False}
            report = sapper.audit_image(model, (images, labels), eps=1, **options)
            ours = torch.tensor([record.distance or torch.inf for record in report.records()])
            row = (f"{theirs:.4g}", f"{ours.median():.4g}", f"{their_time:.1f} s")
            row += (f"{report.cost.seconds:.1f} s",)
            print("", name, f"{attack} {norm}", steps, *row, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
