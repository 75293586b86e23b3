"""Peak memory of loading and scoring a random checkpoint of Ouro-1.4B's full size. Needs a Unix system.

python benchmarks/loading.py
"""

import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import tokenizers
import torch
import tyro

import haltwise as hw
from haltwise.cli.output import show
from haltwise.models.lm.checkpoint import save_ouro
from haltwise.models.lm.ouro import Ouro, OuroConfig
from haltwise.models.lm.tokenizer import Tokenizer
from haltwise.reporting.pieces import Table

OURO_1_4B = OuroConfig(
    vocab_size=49_152,
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=24,
    num_attention_heads=16,
    max_position_embeddings=65_536,
    rope_theta=1e6,
)
GIB = 2**30


def write(folder: Path) -> int:
    with torch.device("meta"):
        network = Ouro(OURO_1_4B).bfloat16()
    network.to_empty(device="cpu").initialise(torch.Generator().manual_seed(0))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    save_ouro(network, Tokenizer(backend), folder)
    return sum(weight.numel() for weight in network.parameters())


def peak() -> float:
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / GIB
    )


def measure(folder: Path, dtype: str) -> list[float]:
    before = peak()
    model = hw.load(folder, device="cpu", dtype=dtype)
    loaded = peak()
    # bfloat16 is very slow on many CPUs, so it gets one token.
    question = ("Question: What melts ice?\nAnswer:", [" heat", " a cold wind", " stone"])
    scores = model.score(*question) if dtype == "float32" else model.score("?", ["A", "B"])
    assert len(scores) == 4 and np.isfinite(scores).all()
    return [before, loaded, peak()]


def main() -> None:
    fresh = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)  # a new process for each job
    with fresh, tempfile.TemporaryDirectory() as folder:
        weights, rows = fresh.submit(write, Path(folder)).result(), []
        for dtype, size in {"float32": 4, "bfloat16": 2}.items():
            figures = [weights * size / GIB, *fresh.submit(measure, Path(folder), dtype).result()]
            rows.append([dtype, *(f"{figure:.2f}" for figure in figures)])
    header = ("dtype", "weights", "before loading", "peak, loading", "peak, scoring")
    show(Table(f"{weights:,} parameters; resident memory in GiB", header, rows))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
