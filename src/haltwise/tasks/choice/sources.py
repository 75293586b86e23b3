"""A benchmark's split, from the hub or from a folder in the hub's or the authors' layout."""

from pathlib import Path

from haltwise.errors import InputError, located
from haltwise.storage import read_text
from haltwise.tasks.choice.benchmarks import BENCHMARKS, Benchmark
from haltwise.tasks.choice.item import Item
from haltwise.tasks.table import Row, csv_records, read_table

_MENDS = {
    "train": "add it, or use --shots 0",
    "dev": "add it, or use --shots 0",
    "validation": "add it, or cut one from the test split with --validation-fraction",
}


def read_split(benchmark: Benchmark, split: str, data: Path | None) -> list[Item]:
    folder = _download(benchmark, split) if data is None else data.expanduser()
    rows = []
    for path in _files(benchmark, split, folder):
        found = _mmlu_rows(path) if path.suffix == ".csv" else read_table(path, columns=())
        rows += [Row(f"{path}: {row.place}", row.cells) for row in found]
    return benchmark.items(rows)


def _download(benchmark: Benchmark, split: str) -> Path:
    import huggingface_hub

    pattern = f"{benchmark.subset}/{split}-*.parquet"
    try:
        folder = Path(
            huggingface_hub.snapshot_download(
                benchmark.repository, repo_type="dataset", allow_patterns=pattern
            )
        )
    except Exception as error:  # the HTTP library's own errors come through, and it varies with the version
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
    else:
        if any(folder.glob(pattern)):
            return folder
        cause = f"found no {pattern}"  # offline, the cache is returned even without this split
    raise InputError(
        f"{benchmark.repository}: could not be fetched from the hub ({cause}); "
        "check the connection, or give a folder with the benchmark's files as --data"
    )


def _files(benchmark: Benchmark, split: str, folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    # Several benchmarks have the same columns, so only the folder's name can show a slip.
    for other in BENCHMARKS.values():
        if other is not benchmark and folder.resolve().name in {other.name, other.subset} - {
            "data",
            "main",
            "all",
        }:
            raise InputError(f"{folder}: this is the folder of {other.name}, not of {benchmark.name}")
    # The benchmark's folder under our name, the hub's or the archive's; or else `folder` is it.
    homes = (benchmark.name, benchmark.repository.partition("/")[2], benchmark.name.partition("_")[0], ".")
    patterns = (f"{split}-*.parquet", f"{split}.parquet", f"{split}.jsonl", benchmark.authors_files[split])
    for home in homes:
        for inner in (".", benchmark.subset, "data", "Data/Main"):
            for pattern in patterns:
                if paths := sorted((folder / home / inner).glob(pattern)):
                    return paths
    mend = "add it" if split == benchmark.scored_split else _MENDS[split]
    raise InputError(f"{folder}: no {split} split of {benchmark.name} ({', '.join(patterns)}); {mend}")


def _mmlu_rows(path: Path) -> list[Row]:
    """The authors' CSV has no header, and its name gives the subject. Cells keep their spaces."""
    subject, text, rows = path.stem.rpartition("_")[0], read_text(path), []
    with located(path):
        for line, cells in csv_records(text):
            if len(cells) == 6:
                row = {"question": cells[0], "choices": cells[1:5], "answer": cells[5], "subject": subject}
                rows.append(Row(f"line {line}", row))
            elif any(cells):
                raise InputError(
                    f"line {line}: {len(cells)} cells, not a question, four choices and a letter"
                )
        if not rows:
            raise InputError("has no rows")
    return rows
