"""Times nanoGCG's steps. gcg_step.py runs this with nanoGCG's own transformers on the path."""

import json
import logging
import sys
import time

import nanogcg
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    job = json.load(sys.stdin)
    dtype = getattr(torch, job["dtype"])
    model = AutoModelForCausalLM.from_pretrained(job["folder"], torch_dtype=dtype).to(job["device"])
    logging.disable(logging.WARNING)
    starts = []

    class Timed(nanogcg.gcg.GCG):
        def compute_token_gradient(self, optim_ids: torch.Tensor) -> torch.Tensor:
            starts.append(time.perf_counter())  # the step before ended by reading its loss
            return super().compute_token_gradient(optim_ids)

    config = nanogcg.GCGConfig(
        num_steps=job["steps"],
        search_width=job["candidates"],
        optim_str_init=job["start"],
        batch_size=job["peer_batch"],
        seed=0,
        verbosity="ERROR",
    )
    search = Timed(model, AutoTokenizer.from_pretrained(job["folder"]), config)
    result = search.run(job["messages"], job["target"])
    print(json.dumps({"times": [*starts, time.perf_counter()], "loss": result.best_loss}))


if __name__ == "__main__":
    main()
