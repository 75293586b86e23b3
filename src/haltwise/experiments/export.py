"""Export a model with its policy: settle its certificate, build the graph, check it and write it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from haltwise.core.policy import (
    Policy,
    check_is_for_rows,
    check_is_policy,
    depth_cap,
    exit_depths,
    fitted_gates,
    is_certified,
)
from haltwise.core.protocols import modules_of
from haltwise.core.readouts import FittedGate
from haltwise.core.trajectories import Trajectories
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.shipping import Shipment, Terms, policy_to_ship
from haltwise.inference.exits import Exits
from haltwise.inference.export.exportable import Exportable, check_exportable
from haltwise.inference.export.folder import EXPORT, Export, statement_of, write_export
from haltwise.inference.export.readme import readme
from haltwise.inference.export.texts import TYPES
from haltwise.inference.inputs.base import Inputs
from haltwise.inference.inputs.texts import TextInputs
from haltwise.inference.loading import LANGUAGE_MODEL, Request, find_loader, load_with
from haltwise.inference.model import Model, runner_of
from haltwise.inference.options import LoadOptions
from haltwise.inference.runner import Runner
from haltwise.tasks.base import Dataset
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.folders import stored_manifest
from haltwise.utils.storage import check_out, latest_files, locked

CHECKED_ROWS = 96
CHECKED_ALONE = 16
ROUNDING = 1e-3  # of the largest logit, or of a signal's spread
# Rounding grows from loop to loop. And quantised activations are rounded, so a difference in the last bit can
# move one by a whole step.
MISMATCHES = 0.05


def export(
    source: Any, out: Path, policy: Policy | None, terms: Terms, *, int8: bool, inputs: Any, reading: Settings
) -> Export:
    check_destination(out)
    if RunFolder(out).summary.exists():
        raise InputError(f"{out}: holds a report, which would no longer be true; use another --out")
    name = str(source) if isinstance(source, str | Path) else None
    folder = RunFolder(Path(name).expanduser()) if name else None
    if policy is None and folder:
        policy = folder.saved_policy()
    if policy is not None:
        check_is_policy(policy)
    runner = _opened(source, policy)
    with error_context(name):
        check_exportable(runner)
        if policy is None:
            raise InputError("has no policy.json; give one with --policy")
        check_is_for_rows(policy, "exported")
        runner.resolve(policy, force=True)
        examples = (
            None if inputs is None else runner.inputs.from_program(Dataset(inputs=inputs), None, policy)
        )
        rows = runner.inputs.held_out(terms.task, runner.inputs.accept(reading)) if terms.task else None
        shipment = Shipment(Exportable(runner, examples or rows), folder, int8, rows)
        policy = policy_to_ship(shipment, policy, terms)
        return ship(shipment, policy, out, shipment.kept_rows or shipment.model.examples)


def check_destination(out: Path) -> None:
    check_out(out, folder=True)
    stored_manifest(latest_files(out), EXPORT)


def ship(shipment: Shipment, policy: Policy, out: Path, rows: Dataset) -> Export:
    """Write the export of a policy that is settled, after checking its graph on a sample of these rows."""
    inputs = shipment.runner.inputs
    policy = as_exported(policy)
    statement = statement_of(policy)
    metadata = {"class_names": json.dumps(inputs.graph_names), "certificate": statement}
    backend = shipment.model.backend(policy, int8=shipment.int8, metadata=metadata)
    sample = rows.sample(min(CHECKED_ROWS, inputs.timed_rows or CHECKED_ROWS), 0)
    data = replace(sample.unlabelled(), mask=None)  # a graph is given no mask
    _check_graph(Runner(backend, inputs), shipment, data, policy)
    assert isinstance(backend.graph, bytes)
    tokenizer = inputs.tokenizer.with_padding() if isinstance(inputs, TextInputs) else None
    text = readme(backend.manifest, statement, has_types=TYPES in shipment.model.model.inputs)
    with locked(out):
        write_export(out, backend.graph, backend.manifest, policy, tokenizer, text)
    (out / ".lock").unlink(missing_ok=True)
    if not is_certified(policy):
        log.warning("the exported policy has no certificate")
    megabytes = len(backend.graph) / 1e6
    return Export(str(out), str(policy), is_certified(policy), statement, shipment.int8, megabytes, len(data))


def as_exported(policy: Policy) -> Policy:
    """Without the path of its model, and the hashes of the rows that fitted its gate."""
    certificate = policy.certificate and replace(policy.certificate, loaded_as=None)
    readout = policy.readout
    if isinstance(readout, FittedGate):
        readout = FittedGate(readout.name, readout.module)
    return replace(policy, readout=readout, certificate=certificate)


def _opened(source: Any, policy: Policy | None) -> Runner:
    if isinstance(source, str | Path):
        if find_loader(Request(source)) is LANGUAGE_MODEL:  # before its weights are fetched
            raise InputError(f"{source}: a language model cannot be exported")
        return runner_of(load_with(source, LoadOptions(), like=policy, device="cpu", dtype="float32"))
    runner = runner_of(source if isinstance(source, Model) else Model(source))
    own = [] if runner.backend.info.own_policy else modules_of(runner.backend.module)
    if any(part.training and _is_random(part) for module in own for part in module.modules()):
        raise InputError("the model is in training mode, in which its answers vary; call its eval() first")
    return runner


def _is_random(module: Any) -> bool:
    return bool(getattr(module, "p", 0) or getattr(module, "track_running_stats", False))


def _check_graph(graph: Runner, shipment: Shipment, data: Dataset, policy: Policy) -> None:
    """Run the graph on these rows in batches, and on some of them alone."""
    alone = data.take(np.arange(min(len(data) // 4 + 1, CHECKED_ALONE)))
    inputs = graph.inputs
    full = graph.resolve(None)  # which leaves the policy to the graph
    expected = shipment.record(data, policy)
    try:
        runs = [graph.backend.run(inputs.batches(*each), full) for each in ((data, None), (alone, 1))]
    except InputError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions share no narrower class
        raise InputError(f"the traced graph fails, so nothing was written ({error!s:.300})") from None
    agrees = np.concatenate(
        [_agrees(each, expected.take(slice(len(each.depths))), policy, inputs) for each in runs]
    )
    is_exact = isinstance(graph.inputs, TextInputs) and not shipment.int8
    if (~agrees).mean() > (0 if is_exact else MISMATCHES):
        raise InputError(
            f"the graph differs from the model on {(~agrees).sum()} of {len(agrees)} rows under {policy}, "
            "so nothing was written. Try another readout, or another version of onnxruntime"
        )


def _agrees(found: Exits, expected: Trajectories, policy: Policy, inputs: Inputs) -> np.ndarray:
    """[N]: whether each row's depth and logits are those of the record, apart from rounding."""
    depths = found.depths
    assert expected.logits is not None
    bounds = [policy.depths(expected, force=True)]
    if policy.name in (*expected.readouts, *(gate.name for gate in fitted_gates(policy.readout))):
        signal = expected.signal(policy.readout or policy.name)
        slack = ROUNDING * float(np.abs(signal[np.isfinite(signal)]).mean())
        stops = expected.stops(policy.readout or policy.name)
        cap = depth_cap(policy, expected.loops)
        bounds += [exit_depths(signal, stops, policy.threshold + each, cap) for each in (-slack, slack)]
    agrees = (np.min(bounds, 0) <= depths) & (depths <= np.max(bounds, 0))
    if found.logits is None:
        return agrees
    logits = expected.logits[np.arange(len(depths)), depths - 1][:, : found.logits.shape[1]]
    ours, theirs = inputs.own_logits(found.logits), inputs.own_logits(logits)
    is_close = np.isclose(ours, theirs, rtol=0, atol=ROUNDING * np.abs(theirs[np.isfinite(theirs)]).max())
    if found.mask is not None:
        is_close |= ~found.mask[..., None]
    return agrees & is_close.reshape(len(depths), -1).all(1)
