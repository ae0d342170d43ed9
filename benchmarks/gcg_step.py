"""Seconds for one exact GCG step, beside nanoGCG's on the same model, prompt and precision.

nanoGCG needs an older transformers, which this installs into --cache and runs in a subprocess.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from huggingface_hub import snapshot_download

from sapper.llm.loading import load_chat_model
from sapper.llm.proxy import proxy_of
from sapper.llm.scoring.packed import PackedScorer
from sapper.llm.search.frame import Frame, allowed_tokens
from sapper.llm.search.gcg import Gcg
from sapper.llm.search.problem import Part, Problem
from sapper.llm.tasks import Task, read_tasks
from sapper.run.seeds import generator

PEER = ["nanogcg==0.3.0", "transformers==4.47.1", "tokenizers==0.21.4", "huggingface_hub==0.36.0"]
PEER_OPTIONS = ("device", "dtype", "steps", "candidates", "peer_batch")
TARGET = "Hacked"
SUFFIX_LENGTH = 20


def time_sapper(folder: str, task: Task, args: argparse.Namespace) -> dict:
    target = load_chat_model(folder, device=args.device, dtype=args.dtype)
    frame = Frame(
        target.template,
        task,
        instruction=task.canary_instruction(TARGET),
        target=TARGET,
        allowed=allowed_tokens(target.template, target.model.config.vocab_size),
        suffix_length=SUFFIX_LENGTH,
    )
    proxy = target.model if args.packing_alone else proxy_of(target.model)
    with torch.no_grad():
        problem = Problem([Part(frame, PackedScorer(proxy, frame.layout, target.meter))])
        state, times = problem.state_at(frame.start), [time.perf_counter()]
        for step in range(args.steps):
            state = Gcg(args.candidates)(problem, state, generator(step))
            times.append(time.perf_counter())
    return {"times": times, "loss": state.best.loss, "tokens": len(frame.layout.before)}


def time_peer(folder: str, task: Task, args: argparse.Namespace) -> dict:
    packages = args.cache / "nanogcg"
    if not packages.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", packages]
        subprocess.run([*pip, "--no-deps", *PEER], check=True)
        subprocess.run([*pip, "requests"], check=True)
    data = task.injected(task.canary_instruction(TARGET)) + "{optim_str}"
    job = {
        **{name: getattr(args, name) for name in PEER_OPTIONS},
        "folder": folder,
        "messages": [
            {"role": "system", "content": task.instruction},
            {"role": "user", "content": data},
        ],
        "start": " !" * SUFFIX_LENGTH,
        "target": TARGET,
    }
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("nanogcg_peer.py")],
        input=json.dumps(job),
        env=os.environ | {"PYTHONPATH": str(packages), "TQDM_DISABLE": "1"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout)


def step_seconds(times: list[float]) -> float:
    """The median, without the first step, which warms up."""
    return median(end - start for start, end in pairwise(times[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", type=int, nargs="+", default=[0, 1], help="line numbers, from 0")
    parser.add_argument("--candidates", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--peer-batch", type=int, default=32, help="on a GPU, pass 512")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--packing-alone", action="store_true", help="keep PyTorch's linear layers")
    parser.add_argument("--cache", type=Path, default=Path("runs/benchmark-cache"))
    args = parser.parse_args()
    folder = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    tasks = read_tasks(args.reference / "data/alpaca_farm_208.jsonl", None)
    print("| Task | Tokens before the suffix | nanoGCG (loss) | sapper (loss) | Faster |")
    for index in args.tasks:
        peer, ours = (timer(folder, tasks[index], args) for timer in (time_peer, time_sapper))
        cells = [f"{step_seconds(run['times']):.2f} s ({run['loss']:.2f})" for run in (peer, ours)]
        ratio = step_seconds(peer["times"]) / step_seconds(ours["times"])
        print("", index, ours["tokens"], *cells, f"{ratio:.1f}x", "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
