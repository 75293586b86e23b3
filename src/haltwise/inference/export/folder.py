"""An export's folder, whose files are tied to its graph and replaced together."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from haltwise.core.policy import Policy, policy_to_json
from haltwise.inference.export.manifest import Manifest
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.folders import Owner
from haltwise.utils.result import Result
from haltwise.utils.storage import digest, json_text, read_json, read_text, replace_together

GRAPH = "model.onnx"
MANIFEST = "export.json"
POLICY = "policy.json"
TOKENIZER = "tokenizer.json"
EXPORT = Owner("an export", MANIFEST, "export", (GRAPH, TOKENIZER, POLICY, "README.md"))


@dataclass(frozen=True)
class Export(Result):
    """What `haltwise.export` wrote."""

    folder: str
    policy: str
    certified: bool
    statement: str
    int8: bool
    megabytes: float
    checked_texts: int  # the rows on which the graph was compared with the model


def statement_of(policy: Policy) -> str:
    return (policy.certificate and policy.certificate.statement) or f"Uncertified: the policy is {policy}."


def write_export(
    out: Path, graph: bytes, manifest: Manifest, policy: Policy, tokenizer: str | None, readme: str
) -> None:
    """Write a whole export into a locked folder."""
    files = {GRAPH: graph, POLICY: json_text("policy", policy_to_json(policy)).encode()}
    if tokenizer:
        files[TOKENIZER] = tokenizer.encode()
    hashes = {name: _hash(name, content) for name, content in files.items()}
    files[MANIFEST] = json_text("export", manifest.model_dump() | {"files": hashes}).encode()
    files["README.md"] = readme.encode()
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


def is_export_of(folder: Path, policy: Policy) -> bool:
    """Whether a folder holds a whole export with just this policy and certificate."""
    try:
        _, found = open_export(folder)
    except InputError:
        return False
    return policy_to_json(found) == policy_to_json(policy)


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
