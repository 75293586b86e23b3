"""Export an encoder with its policy: settle its certificate, build the graph, check it and write it."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from haltwise.core.policy import Policy, check_is_policy, fitted_gates, is_certified
from haltwise.core.readouts import FittedGate, missing_field
from haltwise.core.trajectories import Trajectories
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.shipping import Shipment, Terms, policy_to_ship
from haltwise.inference.engine import LivePolicy
from haltwise.inference.export.folder import EXPORT, Export, Manifest, statement_of, write_export
from haltwise.inference.export.graph import exit_graph
from haltwise.inference.export.runner import Session
from haltwise.inference.inputs.texts import TextInputs, encoder_runner
from haltwise.inference.loading import ENCODER, Request, encoder_checkpoint, find_loader, loaded_as
from haltwise.inference.options import LoadOptions
from haltwise.inference.runner import Runner
from haltwise.tasks.base import Dataset
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.folders import stored_manifest
from haltwise.utils.storage import check_out, latest_files, locked

CHECKED_TEXTS, CHECKED_ALONE = 96, 16
ROUNDING = 1e-3  # of the largest logit, or of a signal's spread
# Quantised activations are rounded, so a difference in the last bit can move one by a whole step.
INT8_MISMATCHES = 0.05


def export(run: str, out: Path, policy: Policy | None, terms: Terms, *, int8: bool) -> Export:
    folder = RunFolder(Path(run).expanduser())
    check_out(out, folder=True)
    stored_manifest(latest_files(out), EXPORT)
    if find_loader(Request(run)) is not ENCODER:
        raise InputError(
            f"{run}: only a text classifier can be exported (ALBERT, BERT, RoBERTa or DistilBERT); give the "
            "folder of one finished run of haltwise finetune, or such a model and --policy"
        )
    if policy is None and not folder.policy.exists():
        raise InputError(f"{run}: has no policy.json; give one with --policy")
    policy = policy or Policy.load(folder.policy)
    check_is_policy(policy)
    checkpoint = encoder_checkpoint(Request(run, LoadOptions.parse(loaded_as(policy, run))))
    runner = encoder_runner(checkpoint, device=torch.device("cpu"), dtype=torch.float32)
    _resolve(runner, policy)
    shipment = Shipment(checkpoint, runner, folder, int8)
    with error_context(run):
        policy = _for_sharing(policy_to_ship(shipment, policy, terms))
    live = _resolve(runner, policy)
    model = exit_graph(checkpoint, live, int8=int8)
    model.metadata_props.add(key="class_names", value=json.dumps(runner.inputs.exits.class_names))
    model.metadata_props.add(key="certificate", value=statement_of(policy))
    graph = model.SerializeToString()
    data = shipment.kept_rows.sample(CHECKED_TEXTS, 0) if shipment.kept_rows else _random_texts(runner)
    _check_graph(Session(graph), shipment, data, policy)
    manifest = Manifest(
        exits=runner.inputs.exits.model_copy(update={"longest": checkpoint.tokenizer.longest}),
        loops=runner.loops,
        width=checkpoint.network.config.hidden_size,
        int8=int8,
        never="-inf" if live.readout and live.readout.stops == "below" else "inf",
    )
    with locked(out):
        write_export(
            out, graph, manifest, policy, checkpoint.tokenizer.with_padding(), runner.backend.info.step
        )
    (out / ".lock").unlink(missing_ok=True)
    if not is_certified(policy):
        log.warning("the exported policy has no certificate")
    return Export(
        str(out), str(policy), is_certified(policy), statement_of(policy), int8, len(graph) / 1e6, len(data)
    )


def _resolve(runner: Runner[TextInputs], policy: Policy) -> LivePolicy:
    live = runner.resolve(policy, force=True)
    if live.readout and live.readout.reads == "gate_logits" and runner.backend.module.gate is None:
        raise missing_field(live.readout)
    return live


def _for_sharing(policy: Policy) -> Policy:
    """Without the path of its model, and the hashes of the rows that fitted its gate."""
    certificate = policy.certificate and replace(policy.certificate, loaded_as=None)
    readout = policy.readout
    if isinstance(readout, FittedGate):
        readout = FittedGate(readout.name, readout.module)
    return replace(policy, readout=readout, certificate=certificate)


def _random_texts(runner: Runner[TextInputs]) -> Dataset:
    rng, backend = np.random.default_rng(0), runner.inputs.tokenizer.backend
    texts = [
        backend.decode(rng.integers(backend.get_vocab_size(), size=4 + row % 12).tolist())
        for row in range(32)
    ]
    return Dataset(inputs=[text or "a" for text in texts])


def _check_graph(session: Session, shipment: Shipment, data: Dataset, policy: Policy) -> None:
    """Run the graph on these texts in batches, and on some of them alone."""
    inputs, alone = shipment.runner.inputs, np.arange(min(len(data), CHECKED_ALONE))
    runs = session.run(inputs.batches(data)), session.run(inputs.batches(data.take(alone), 1))
    outputs = [np.concatenate(each) for each in zip(*runs, strict=True)]
    expected = shipment.record(data, policy).take(np.r_[: len(data), alone])
    _check(outputs, expected, policy, INT8_MISMATCHES if shipment.int8 else 0)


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
