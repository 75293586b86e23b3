"""An export's README.md, which shows how to run it without haltwise."""

import textwrap
from string import Template

from haltwise.core.tasks import ENCODER_TASKS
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
$show
""")

_BEST = "print([classes[number] for number in logits.argmax(1)], depth)"
_RANKED = "print(np.lexsort((-logits[:, 0], -depth)), depth)  # best first: by depth, and then by score"
_TWO_TEXTS = '"A first text", "Another"'
# By task: the example's inputs, the line that shows its answers, and what else a user must know.
_USE = {
    "classification": (_TWO_TEXTS, _BEST, ""),
    "multi-label": (
        _TWO_TEXTS,
        "print([np.array(classes)[row > 0].tolist() for row in logits[:, :, 1]], depth)",
        "",
    ),
    "tagging": (
        _TWO_TEXTS,
        "print([[classes[number] for number in row] for row in logits.argmax(2)], depth)",
        " The tags of special tokens and of padding mean nothing.",
    ),
    "reranking": (
        '("A query", "A document"), ("A query", "Another")',
        _RANKED,
        " A call's rows compete, so give it all the documents of one query, and no others.",
    ),
    "zero-shot": (
        '("A text", hypothesis) for hypothesis in classes',
        _RANKED,
        " A call's rows compete, so give it one text with all of the hypotheses, and no others.",
    ),
}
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
        example, show, caution = _USE[manifest.exits.task]
        if example == _TWO_TEXTS and "pair_column" in manifest.exits.columns:
            example = '("A first text", "Its pair")'
        parts = {
            "title": ENCODER_TASKS[manifest.exits.task].model.capitalize(),
            "row": "text",
            "packages": "onnxruntime tokenizers",
            "code": TEXTS.substitute(example=example, show=show, types=TYPES * has_types),
            "more": f"The tokenizer pads each batch, and cuts a text to {manifest.exits.longest} tokens."
            + caution,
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
