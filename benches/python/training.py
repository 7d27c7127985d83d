"""The memory and the time that training a transformer on varying sequence lengths takes, with expandable segments and with dunnage."""

import json
import os
import random
import subprocess
import sys
import time

STEPS, BATCH, WORDS, WIDTH = 40, 8, 32000, 1024
SETTINGS = {"expandable": "expandable_segments:True", "dunnage": ""}


def train(allocator: str) -> dict[str, float]:
    import dunnage
    import torch

    if allocator == "dunnage":
        dunnage.torch.install()
    torch.manual_seed(0)
    with torch.device("cuda"):
        layers = (
            torch.nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, batch_first=True)
            for _ in range(8)
        )
        model = torch.nn.Sequential(
            torch.nn.Embedding(WORDS, WIDTH), *layers, torch.nn.Linear(WIDTH, WORDS)
        )
    optimizer, lengths = torch.optim.AdamW(model.parameters(), 1e-4), random.Random(0)
    times = [time.perf_counter()]
    for _ in range(STEPS):
        words = torch.randint(WORDS, (BATCH, lengths.randint(64, 2048)), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(
                model(words).flatten(0, 1), words.flatten()
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        last = loss.item()
        times.append(time.perf_counter())
    if allocator == "dunnage":
        stats = dunnage.Pool.default(0).stats()
        reserved, live = stats.peak_reserved_bytes, stats.peak_live_bytes
    else:
        reserved = torch.cuda.max_memory_reserved()
        live = torch.cuda.max_memory_allocated()
    # The first step loads the kernels.
    seconds = times[-1] - times[1]
    return {"reserved": reserved, "live": live, "loss": last, "seconds": seconds}


def main() -> None:
    results = {
        name: json.loads(
            subprocess.check_output(
                [sys.executable, __file__, name],
                env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting},
            )
        )
        for name, setting in SETTINGS.items()
    }
    for name, result in results.items():
        print(
            f"{name}: {result['reserved'] / 2**30:.2f} GiB reserved for {result['live'] / 2**30:.2f} live, "
            f"{result['reserved'] / results['expandable']['reserved']:.3f} of expandable; "
            f"{result['seconds']:.2f} s; last loss {result['loss']:.4f}"
        )


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1]))) if sys.argv[1:] else main()
