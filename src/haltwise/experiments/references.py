"""Another model's answers to a run's validation rows, which the run keeps for its export."""

import torch

from haltwise.analysis.losses import Reference
from haltwise.core.policy import Policy
from haltwise.experiments.folder import RunFolder
from haltwise.utils.errors import InputError
from haltwise.utils.storage import read_tensors, write_tensors


def save_reference(folder: RunFolder, reference: Reference) -> None:
    header = {"name": reference.name, "fingerprint": reference.fingerprint}
    write_tensors(folder.reference, "rows", {"answers": torch.tensor(reference.answers)}, header)


def kept_reference(folder: RunFolder) -> Reference | None:
    if not folder.reference.is_file():
        return None
    tensors, header = read_tensors(folder.reference, "rows")
    if "answers" not in tensors:
        raise InputError(f"{folder.reference}: has no answers; delete policy.json, and run its command again")
    answers = tensors["answers"].numpy()
    return Reference(str(header.get("name")), answers, None, header.get("fingerprint"), "record")


def is_against(policy: Policy | None, reference: Reference) -> bool:
    claim = policy and policy.certificate
    return bool(
        claim and (claim.reference, claim.reference_fingerprint) == (reference.name, reference.fingerprint)
    )
