"""The one check of a certificate, which is made wherever a policy runs, ships or is reported."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from haltwise.core.certificate import Certificate
from haltwise.core.scope import Mismatch, Scope
from haltwise.utils.errors import InputError


def check_certificate(certificate: Certificate, use: Scope, *, force: bool = False) -> Certificate:
    """The certificate as it stands for this use: itself if it covers it, and otherwise withdrawn.

    A use by another model or for another task is refused, unless it is forced.
    """
    differences = certificate.scope.differences(use)
    wrong = certificate.scope.conflicts(use)
    if wrong and not force:
        fixes = ", ".join(_fixes(certificate, wrong))
        raise InputError(f"this policy was calibrated for {' and '.join(map(str, wrong))}; {fixes}")
    if not differences or not certificate.certified:
        return certificate
    return withdrawn(certificate, "; ".join(map(_reason, wrong or differences)))


def withdrawn(certificate: Certificate, reason: str) -> Certificate:
    """A certificate that claims nothing. It keeps its limits and figures, which an audit can still test."""
    statement = f"Uncertified: the policy's guarantee does not apply here, because {reason}."
    return replace(certificate, certified=False, statement=statement)


def _reason(difference: Mismatch) -> str:
    field, ours, theirs = difference
    if field == "dtype":
        return f"it was calibrated in {ours} and runs in {theirs}; give the same dtype, or calibrate again"
    if field == "formatted":
        return (
            "these prompts are scored as they are, without its template and shots; give each question as a "
            "dict of its columns to have those applied"
        )
    if field == "decoding" and not ours:
        return (
            "it comes from a record at full depth, and does not cover generation; haltwise "
            "calibrate-generation gives one that does, and lossless mode needs none"
        )
    if field == "decoding" and not theirs:
        return "it is for generated text"
    if field == "decoding":
        changed = (f"{key} = {ours[key]}, not {theirs[key]}" for key in ours if ours[key] != theirs[key])
        return f"it was calibrated with {' and '.join(changed)}"
    return f"it was calibrated for {difference}"


def _fixes(certificate: Certificate, wrong: Sequence[Mismatch]) -> Iterator[str]:
    """The ways out. A fingerprint alone tells nobody which option they forgot."""
    fields = {each.field for each in wrong}
    if "model" in fields and certificate.loaded_as:
        options = {key: value for key, value in certificate.loaded_as.items() if value or value == 0}
        source = options.pop("source", None)
        listed = "".join(f", {key} {value}" for key, value in options.items())
        yield f"load its own model ({source}{listed}), as hw.load(source, like=policy) does"
    elif "model" in fields:
        yield "load the model that was recorded, with the same --revision, --exits, --loops and --state-seed"
    if "normalisation" in fields:
        yield f"pass normalisation={certificate.origin.normalisation!r}"
    yield "calibrate again"
    yield "or force it (force=True, --force) and lose its guarantee"
