"""An export's folder, whose files are tied to its graph and replaced together."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from pydantic import Field, PositiveInt

from haltwise.core.policy import Policy, policy_to_json
from haltwise.models.encoder.checkpoint import Exits
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.folders import Owner
from haltwise.utils.result import Result
from haltwise.utils.storage import digest, json_text, read_json, read_text, replace_together

GRAPH, MANIFEST, POLICY, TOKENIZER = "model.onnx", "export.json", "policy.json", "tokenizer.json"
EXPORT = Owner("an export", MANIFEST, "export", (GRAPH, TOKENIZER, POLICY, "README.md"))

README = Template("""\
# A text classifier that exits early

`model.onnx` stops each text as soon as its policy allows, after at most $loops ${step}s.
Its weights are $precision.

$certificate

It needs only `pip install onnxruntime tokenizers`. In this folder:

```python
import json

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # for tokenizers 1.0
session = onnxruntime.InferenceSession("model.onnx")
classes = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
batch = tokenizer.encode_batch([$example])
ids = np.array([text.ids for text in batch], np.int64)
mask = np.array([text.attention_mask for text in batch], np.int64)
logits, depth = session.run(None, {"input_ids": ids, "attention_mask": mask})
print([classes[number] for number in logits.argmax(1)], depth)
```

The tokenizer pads each batch, and truncates a text to $longest tokens.
`policy.json` has the certificate's figures.
""")


class Manifest(Settings):
    """An exported folder's export.json."""

    exits: Exits
    loops: PositiveInt
    width: PositiveInt
    int8: bool
    never: str  # the threshold that no signal reaches: "inf" or "-inf"
    files: dict[str, str] = Field(default_factory=dict)  # a hash of each file that belongs with it


@dataclass(frozen=True)
class Export(Result):
    """What `haltwise.export` wrote."""

    folder: str
    policy: str
    certified: bool
    statement: str
    int8: bool
    megabytes: float
    checked_texts: int  # on which the graph was compared with the model


def statement_of(policy: Policy) -> str:
    return (policy.certificate and policy.certificate.statement) or f"Uncertified: the policy is {policy}."


def write_export(
    out: Path, graph: bytes, manifest: Manifest, policy: Policy, tokenizer: str, step: str
) -> None:
    """Write a whole export into a locked folder."""
    files = {
        GRAPH: graph,
        TOKENIZER: tokenizer.encode(),
        POLICY: json_text("policy", policy_to_json(policy)).encode(),
    }
    hashes = {name: _hash(name, content) for name, content in files.items()}
    files[MANIFEST] = json_text("export", manifest.model_dump() | {"files": hashes}).encode()
    takes_pairs = "pair_column" in manifest.exits.columns
    files["README.md"] = README.substitute(
        loops=manifest.loops,
        step=step,
        precision="quantised to int8" if manifest.int8 else "float32",
        certificate=textwrap.indent(textwrap.fill(statement_of(policy), 100), "    "),  # as code, not markup
        example='("A first text", "Its pair")' if takes_pairs else '"A first text", "Another"',
        longest=manifest.exits.longest,
    ).encode()
    replace_together(out, files)


def open_export(folder: Path) -> tuple[Manifest, Policy]:
    """An export's manifest and policy, after checking that its files are those that were written together."""
    stored = read_json(folder / MANIFEST, "export")
    with error_context(folder / MANIFEST):
        manifest = Manifest.parse(stored)
    policy = Policy.load(folder / POLICY)
    for name in manifest.files.keys() & {GRAPH, TOKENIZER, POLICY}:
        file = folder / name
        if not file.is_file():
            raise InputError(f"{file}: no such file; export again")
        if (
            _hash(name, file.read_bytes() if name == GRAPH else read_text(file).encode())
            != manifest.files[name]
        ):
            raise foreign_file(file)
    return manifest, policy


def foreign_file(file: Path) -> InputError:
    return InputError(
        f"{file}: is damaged, or was not exported with the other files here. The graph holds its own policy, "
        "so restore the file, or export again"
    )


def _hash(name: str, content: bytes) -> str:
    """A JSON file is hashed by its values, since a checkout may change its line ends."""
    try:
        values: Any = content if name == GRAPH else json.loads(content)
    except ValueError:
        values = content
    return digest(values)
