"""Frontiers, refitted gates, the diagnosis and calibration. All of it works on records alone."""

from haltwise.analysis.auditing import Audit, audit
from haltwise.analysis.calibration import calibrate
from haltwise.analysis.comparison import Comparison, compare
from haltwise.analysis.diagnosis import diagnose
from haltwise.analysis.findings import Evidence, evidence
from haltwise.analysis.gates import fit_gate, fit_gates
from haltwise.analysis.verdict import Diagnosis

__all__ = [
    "Audit",
    "Comparison",
    "Diagnosis",
    "Evidence",
    "audit",
    "calibrate",
    "compare",
    "diagnose",
    "evidence",
    "fit_gate",
    "fit_gates",
]
