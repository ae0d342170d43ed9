"""Peak memory of `sapper audit image` as the data grows. Needs Linux or macOS.

    python benchmarks/image_memory.py [--counts 1000 10000] [--side 128] [--eps 8/255]

The model is tiny and right on every image, so every image is read and attacked. All hold at the
default eps. At 0.4 all break, and their evidence is saved too.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

# In a file of its own, to keep torch out of this process: a child's peak starts from its parent's.
MODEL = """
import torch
from torch import nn

def build():
    head = nn.Linear(3, 2)
    head.load_state_dict({"weight": torch.eye(2, 3), "bias": torch.tensor([0.5, 0.0])})
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
"""
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def write_data(root: Path, count: int, side: int) -> dict[str, Path]:
    tile = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    image = np.tile(tile, (side // 8, side // 8, 1))
    arrays = {"x": np.broadcast_to(image, (count, *image.shape)), "y": np.zeros(count, int)}
    paths = {"npz": root / "a.npz", "compressed npz": root / "b.npz", "folder": root / "images"}
    np.savez(paths["npz"], **arrays)
    np.savez_compressed(paths["compressed npz"], **arrays)
    Image.fromarray(image).save(png := io.BytesIO(), "PNG")
    (paths["folder"] / "0").mkdir(parents=True)
    for index in range(count):
        (paths["folder"] / f"0/{index}.png").write_bytes(png.getvalue())
    return paths


def peak_bytes(model: Path, data: Path, eps: str) -> int:
    command = [sys.executable, "-m", "sapper", "audit", "image", "--model", f"{model}:build"]
    command += ["--data", str(data), "--eps", eps, "--attack", "fgsm", "--device", "cpu"]
    with tempfile.TemporaryFile("w+") as log:
        audit = subprocess.Popen([*command, "--out", f"{data}.run"], stdout=log, stderr=log)
        _, status, usage = os.wait4(audit.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"The audit of {data} failed:\n{log.read()}")
    return usage.ru_maxrss * RSS_UNIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--side", type=int, default=128, help="a multiple of 8")
    parser.add_argument("--eps", default="8/255")
    options = parser.parse_args()
    print("| Data | Images | Pixels as bytes, MiB | Peak RSS, MiB |\n|---|---|---|---|")
    for count in options.counts:
        with tempfile.TemporaryDirectory() as scratch:
            model = Path(scratch, "tiny.py")
            model.write_text(MODEL)
            pixels = count * 3 * options.side**2 / 2**20
            for kind, data in write_data(Path(scratch), count, options.side).items():
                peak = peak_bytes(model, data, options.eps) / 2**20
                print(f"| {kind} | {count:,} | {pixels:.0f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
