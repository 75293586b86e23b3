"""Runs the main job on the lowest versions that pyproject.toml declares. `make test-oldest` calls this."""

import re
import sys
import tempfile
import tomllib
from pathlib import Path


def lowest_versions():
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["onnx"]]
    # PyTorch keeps its pinned version, since PyPI's builds of the older ones are several GB with CUDA.
    pinned = re.findall("^torch==.*", Path("constraints.txt").read_text(encoding="utf-8"), re.MULTILINE)
    return pinned + [
        re.sub(r">=([\d.]+).*", r"==\1", each) for each in declared if not each.startswith("torch")
    ]


def main_job(folder):
    """ALBERT has loops, and MPNet is run by transformers."""
    from helpers.tiny_encoder import drawn, write_encoder

    import haltwise as hw
    from haltwise.cli import main

    texts = [text for text, _ in drawn(500)]
    (folder / "texts.txt").write_text("\n".join(texts[:400]), encoding="utf-8")
    for family in ("albert", "mpnet"):
        model, out = str(folder / family), str(folder / f"fast-{family}")
        write_encoder(Path(model), family, num_hidden_layers=3)
        assert (
            main(["speedup", model, "--task", str(folder / "texts.txt"), "--out", out, "--max-drop", "0.2"])
            == 0
        )
        assert hw.Policy.load(Path(out, "policy.json")).certificate.certified
        expected = hw.load(model).predict(texts[400:]).answers
        assert ([each["label"] for each in hw.pipeline(out)(texts[400:])] == expected).mean() > 0.75


if __name__ == "__main__" and sys.argv[1:] == ["--versions"]:
    print(*lowest_versions(), sep="\n")
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main_job(Path(scratch))
