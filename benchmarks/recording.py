"""Peak memory of recording, at N and 10 N examples, against the records' own size. Needs Linux or macOS."""

import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tyro
from ratios import untrained

import haltwise as hw
from haltwise.inference.inputs.sequences import TaskMetadata
from haltwise.models import checkpoint

MB = 2**20


def measure(count: int) -> tuple[float, float, float]:
    """MB at the peak of a fresh process that draws, records and saves; of the record; and of its examples."""
    settings, network = untrained("demo", f"task.test_examples={count}")
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = settings.task.vocabulary()
        about = TaskMetadata(task=settings.task, alphabet=vocabulary, seed=0)
        architecture = checkpoint.Architecture(
            model=settings.model,
            vocabulary=len(vocabulary.symbols),
            classes=vocabulary.classes,
            gate="linear",
        )
        checkpoint.save(network, architecture, about.model_dump(), Path(folder))
        examples, file = settings.task.split("test"), Path(folder, "test.safetensors")
        hw.load(folder, device="cpu").record(examples, labels=examples.answers).save(file)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return (
            peak / MB,
            file.stat().st_size / MB,
            sum(array.nbytes for array in vars(examples).values()) / MB,
        )


def main(*, examples: int = 20_000) -> None:
    sizes = []
    for count in (examples, 10 * examples):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            sizes.append(fresh.submit(measure, count).result())
        print("{:,} examples: peak {:.0f} MB, record {:.0f} MB, examples {:.0f} MB".format(count, *sizes[-1]))
    (peak, record, _), (more_peak, more_record, _) = sizes
    print(f"growth of the peak over growth of the record: {(more_peak - peak) / (more_record - record):.2f}")


if __name__ == "__main__":
    tyro.cli(main)
