"""An export's README.md, which shows how to run it without haltwise."""

import textwrap
from string import Template

from haltwise.inference.export.manifest import Manifest
from haltwise.utils.errors import escape_control_characters

README = Template("""\
# $title that exits early

`model.onnx` stops each $row as soon as its policy allows, after at most $loops ${step}s.
Its weights are $precision.

$certificate

It needs only `pip install $packages`. In this folder:

```python
$code```

$more
`policy.json` has the certificate's figures. With haltwise, `$call(FOLDER)` opens the folder.
""")

TEXTS = Template("""\
import json
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnxruntime
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # for tokenizers 1.0
session = onnxruntime.InferenceSession("model.onnx")
classes = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
batch = tokenizer.encode_batch([$example])
inputs = {
    "input_ids": np.array([text.ids for text in batch], np.int64),
    "attention_mask": np.array([text.attention_mask for text in batch], np.int64),
$types}
logits, depth = session.run(None, inputs)
print([classes[number] for number in logits.argmax(1)], depth)
""")
TYPES = '    "token_type_ids": np.array([text.type_ids for text in batch], np.int64),\n'

ARRAYS = Template("""\
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
inputs = np.zeros($shape, "$dtype")  # two rows
logits, depth = session.run(None, {"inputs": inputs})
print(logits.argmax(-1), depth)
""")


def readme(manifest: Manifest, statement: str, *, has_types: bool) -> str:
    if manifest.exits:
        takes_pairs = "pair_column" in manifest.exits.columns
        example = '("A first text", "Its pair")' if takes_pairs else '"A first text", "Another"'
        parts = {
            "title": "A text classifier",
            "row": "text",
            "packages": "onnxruntime tokenizers",
            "code": TEXTS.substitute(example=example, types=TYPES * has_types),
            "more": f"The tokenizer pads each batch, and cuts a text to {manifest.exits.longest} tokens.",
            "call": "haltwise.pipeline",
        }
    else:
        assert manifest.array
        is_puzzle = manifest.array.puzzles is not None
        parts = {
            "title": "A looped model",
            "row": "row",
            "packages": "onnxruntime",
            "code": ARRAYS.substitute(shape=(2, *manifest.array.shape), dtype=manifest.array.dtype),
            "more": "A row is its puzzle's identifier, or 0, and then its tokens." * is_puzzle,
            "call": "haltwise.load",
        }
    return README.substitute(
        parts,
        loops=manifest.loops,
        step=manifest.step,
        precision="quantised to int8" if manifest.int8 else "float32",
        # As code, not markup.
        certificate=textwrap.indent(textwrap.fill(escape_control_characters(statement), 100), "    "),
    )
