"""Export an encoder with its policy: build the graph, certify it again if it is quantised, and check it."""

import json
import textwrap
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import torch

from haltwise.analysis.calibrate import calibrate
from haltwise.analysis.splits import rows_for_validation
from haltwise.core.policy import Policy, check_is_policy, fitted_gates, live_readout
from haltwise.core.readouts import missing_field
from haltwise.core.trajectories import Trajectories
from haltwise.experiments.finetuning import FinetuningJob
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.pipeline import RunOptions
from haltwise.experiments.plan import stored_settings
from haltwise.inference.engine import Batches, LivePolicy, unroll
from haltwise.inference.export.graph import exit_graph, recording_graph
from haltwise.inference.export.runner import GRAPH, MANIFEST, Export, Manifest, Session
from haltwise.inference.inputs.texts import TextInputs, encoder_runner
from haltwise.inference.loading import ENCODER, Request, encoder_checkpoint, find_loader, loaded_as
from haltwise.inference.options import LoadOptions
from haltwise.inference.runner import Runner
from haltwise.models.encoder.checkpoint import EncoderCheckpoint
from haltwise.tasks.base import Dataset
from haltwise.utils.errors import InputError, log
from haltwise.utils.storage import atomic, check_out, digest, locked, write_json, write_text

CHECKED_TEXTS, CHECKED_ALONE = 96, 16
ROUNDING = 1e-3  # of the largest logit, or of a signal's spread
# Quantised activations are rounded, so a difference in the last bit can move one by a whole step.
INT8_MISMATCHES = 0.05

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


def export(run: str, out: Path, policy: Policy | None, *, int8: bool) -> Export:
    folder = RunFolder(Path(run).expanduser())
    _check_out(out)
    if find_loader(Request(run)) is not ENCODER:
        raise InputError(
            f"{run}: only a text classifier can be exported (ALBERT, BERT, RoBERTa or DistilBERT); give the "
            "folder of one finished run of haltwise finetune, or such a model and --policy"
        )
    if policy is None and not folder.policy.exists():
        raise InputError(f"{run}: has no policy.json; give one with --policy")
    check_is_policy(policy := policy or Policy.load(folder.policy))
    checkpoint = encoder_checkpoint(Request(run, LoadOptions.parse(loaded_as(policy, run))))
    runner = encoder_runner(checkpoint, device=torch.device("cpu"), dtype=torch.float32)
    if policy.calibrated_for.model not in (None, runner.fingerprint):
        raise InputError(f"this policy was calibrated for another model than {run}; give one of its own")
    live = _resolve(runner, policy)
    data = _validation_rows(folder, required=int8)
    if int8:
        assert data
        policy, expected = _certified_again(runner, checkpoint, folder, data, policy)
        live, batches = _resolve(runner, policy), runner.inputs.batches(data)
    else:
        batches = runner.inputs.batches(data.sample(CHECKED_TEXTS, 0)) if data else _random_texts(runner)
        expected = _recorded_in_pytorch(runner, batches, live)
    model, manifest = exit_graph(checkpoint, live, int8=int8), _manifest(runner, live, int8)
    statement = (policy.calibration or {}).get("statement") or f"Uncertified: the policy is {policy}."
    for key, value in {
        "class_names": json.dumps(manifest.exits.class_names),
        "certificate": statement,
    }.items():
        model.metadata_props.add(key=key, value=value)
    graph = model.SerializeToString()
    session, alone = Session(graph), np.arange(min(len(batches), CHECKED_ALONE))
    singly = Batches.sized(batches.inputs[: len(alone)], batches.tokens[alone], 0, 1)
    outputs = [np.concatenate(each) for each in zip(session.run(batches), session.run(singly), strict=True)]
    _check(outputs, expected.take(np.r_[: len(batches), alone]), policy, INT8_MISMATCHES if int8 else 0)
    with locked(out):
        _write(out, graph, runner, policy, manifest, statement)
    (out / ".lock").unlink(missing_ok=True)
    certified = bool((policy.calibration or {}).get("certified"))
    if not certified:
        log.warning("the exported policy has no certificate")
    return Export(str(out), str(policy), certified, statement, int8, len(graph) / 1e6, len(batches))


def _check_out(out: Path) -> None:
    check_out(out, folder=True)
    names = (GRAPH, "tokenizer.json", "policy.json", "README.md")
    if not (out / MANIFEST).exists() and (taken := [name for name in names if (out / name).exists()]):
        raise InputError(f"{out / taken[0]} exists but is not an export's; use another --out")


def _resolve(runner: Runner[TextInputs], policy: Policy) -> LivePolicy:
    live = runner.resolve(policy, Dataset(inputs=[]), force=True)
    if live.readout and live.readout.reads == "gate_logits" and runner.backend.module.gate is None:
        raise missing_field(live.readout)
    return live


def _validation_rows(folder: RunFolder, *, required: bool) -> Dataset | None:
    """The run's own, if its files are still there and unchanged."""
    try:
        if not folder.manifest.exists():
            raise InputError(f"{folder.path} is not the folder of a run")
        job = FinetuningJob(stored_settings(folder), folder.path, RunOptions(device="cpu"))
        job.check_data()
        return job.splits["validation"]
    except InputError as error:
        if required:
            raise InputError(f"--int8 is certified on a run's validation rows, but {error}") from None
        return None


def _random_texts(runner: Runner[TextInputs]) -> Batches:
    rng, backend = np.random.default_rng(0), runner.inputs.tokenizer.backend
    texts = [
        backend.decode(rng.integers(backend.get_vocab_size(), size=4 + row % 12).tolist())
        for row in range(32)
    ]
    return runner.inputs.batches(Dataset(inputs=[text or "a" for text in texts]))


@torch.inference_mode()
def _recorded_in_pytorch(runner: Runner[TextInputs], batches: Batches, live: LivePolicy) -> Trajectories:
    loops = list(unroll(runner.backend.module, batches.inputs))
    fields: dict[str, Any] = {name: torch.stack([seen[name] for seen in loops], 1) for name in loops[0]}
    record = Trajectories.from_arrays(**fields)
    return record.with_signals([live.readout] if live.readout else [])


def _certified_again(
    runner: Runner[TextInputs],
    checkpoint: EncoderCheckpoint,
    folder: RunFolder,
    data: Dataset,
    policy: Policy,
) -> tuple[Policy, Trajectories]:
    """The quantised graph's policy, under the old one's promise, and that graph's record."""
    log.info(f"quantising, and certifying again on {len(data):,} validation rows")
    claim, readout = policy.calibration or {}, live_readout(policy)
    floats, gates = Trajectories.load(folder.record("validation")), fitted_gates(readout)
    if floats.origin.model != runner.fingerprint:
        raise InputError(
            f"{folder.record('validation')}: is of another model; delete it and run the command again"
        )
    graph = recording_graph(checkpoint, int8=True).SerializeToString()
    logits, hidden = Session(graph).run(runner.inputs.batches(data))
    gate = runner.backend.module.gate
    record = Trajectories.from_arrays(
        logits,
        hidden=hidden,
        gate_logits=gate and gate(torch.from_numpy(hidden)),
        labels=floats.labels if floats.labelled else None,
        ids=floats.ids,
        groups=floats.groups,
        tokens=floats.tokens,
        class_names=floats.class_names,
    )
    record = replace(record, origin=floats.origin.model_copy(update={"model": digest(graph)}))
    record = record.with_signals([readout] if readout else [])
    if claim.get("method") in (None, "uncertified", "mean depth"):  # there is no promise to renew
        said = f"Uncertified: the policy is {policy}, which was chosen before the model was quantised."
        return replace(policy, calibrated_for=record.origin, calibration={"statement": said}), record
    # A fitted gate knows its own rows only in the float model's record.
    rows = np.isin(floats.ids, rows_for_validation(floats, gates).ids)
    assert floats.logits is not None
    reference = Trajectories.from_arrays(
        floats.logits[rows, : claim.get("reference_depth")], ids=floats.ids[rows]
    )
    certified = calibrate(
        record.take(rows),
        **{name: claim[name] for name in ("max_drop", "confidence", "max_class_drop") if claim.get(name)},
        against="last" if floats.origin.labels_from else reference,
        readouts=[readout] if readout and not gates else [],
        gates=gates,
    )
    found = certified.calibration or {}
    depth = claim.get("reference_depth")
    said = found["statement"].replace(
        "the other model", f"the float model{f' at depth {depth}' if depth else ''}"
    )
    if claim.get("against") == "record":
        said += " The float model's own certificate, against another model, does not carry over."
    return replace(certified, calibration=found | {"statement": f"After quantising to int8: {said}"}), record


def _check(outputs: list[np.ndarray], expected: Trajectories, policy: Policy, allowed: float) -> None:
    """Refuse a graph whose depths or logits are not those of the record, apart from rounding."""
    logits, depths = outputs
    assert expected.logits is not None
    bounds = [policy.depths(expected, force=True)]
    if policy.readout is not None and policy.name in (
        *expected.readouts,
        *(g.name for g in fitted_gates(policy.readout)),
    ):
        signal = expected.signal(policy.readout)
        slack = ROUNDING * float(np.abs(signal[np.isfinite(signal)]).mean())
        bounds += [
            replace(policy, threshold=policy.threshold + s).depths(expected, force=True)
            for s in (-slack, slack)
        ]
    errors = np.abs(logits - expected.logits[np.arange(len(depths)), depths - 1]).max(1)
    agrees = (np.min(bounds, 0) <= depths) & (depths <= np.max(bounds, 0))
    agrees &= errors <= ROUNDING * np.abs(expected.logits).max()
    if (~agrees).mean() > allowed:
        raise InputError(
            f"the graph differs from the model on {(~agrees).sum()} of {len(agrees)} texts under {policy}, "
            "so nothing was written. Try another readout, or another version of onnxruntime"
        )


def _manifest(runner: Runner[TextInputs], live: LivePolicy, int8: bool) -> Manifest:
    return Manifest(
        exits=runner.inputs.exits,
        loops=runner.loops,
        width=runner.backend.module.config.hidden_size,
        int8=int8,
        never="-inf" if live.readout and live.readout.stops == "below" else "inf",
    )


def _write(
    out: Path, graph: bytes, runner: Runner[TextInputs], policy: Policy, manifest: Manifest, statement: str
) -> None:
    """The old graph goes first and the new one comes last, so that none ever has another's certificate."""
    with atomic(out / GRAPH) as temporary:
        temporary.write_bytes(graph)
        (out / GRAPH).unlink(missing_ok=True)
        write_json(out / MANIFEST, "export", manifest.model_dump())
        policy.save(out / "policy.json")
        write_text(out / "tokenizer.json", runner.inputs.tokenizer.with_padding())
        readme = README.substitute(
            loops=runner.loops,
            step="loop" if runner.backend.module.config.is_looped else "layer",
            precision="quantised to int8" if manifest.int8 else "float32",
            certificate="\n".join(
                f"    {line}" for line in textwrap.wrap(statement, 100)
            ),  # as code, not markup
            example='("A first text", "Its pair")'
            if "pair_column" in runner.inputs.exits.columns
            else '"A first text", "Another"',
            longest=runner.inputs.tokenizer.longest,
        )
        write_text(out / "README.md", readme)
