"""The most memory that training a transformer on varying sequence lengths reserves, with expandable segments and with dunnage."""

import json
import os
import random
import subprocess
import sys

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
    if allocator == "dunnage":
        stats = dunnage.Pool.default(0).stats()
        return {
            "reserved": stats.peak_reserved_bytes,
            "live": stats.peak_live_bytes,
            "loss": last,
        }
    return {
        "reserved": torch.cuda.max_memory_reserved(),
        "live": torch.cuda.max_memory_allocated(),
        "loss": last,
    }


def main() -> None:
    runs = {
        name: subprocess.Popen(
            [sys.executable, __file__, name],
            env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting},
            stdout=subprocess.PIPE,
        )
        for name, setting in SETTINGS.items()
    }
    results = {name: json.loads(run.communicate()[0]) for name, run in runs.items()}
    for name, result in results.items():
        print(
            f"{name}: {result['reserved'] / 2**30:.2f} GiB reserved for {result['live'] / 2**30:.2f} live, "
            f"{result['reserved'] / results['expandable']['reserved']:.3f} of expandable; last loss {result['loss']:.4f}"
        )


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1]))) if sys.argv[1:] else main()
