"""From records to results: each run's analysis, then the study's summary and the paper's claims."""

from haltwise.experiments.results.records import analyse_records
from haltwise.experiments.results.run import analyse_run
from haltwise.experiments.results.summary import compact, summarise

__all__ = ["analyse_records", "analyse_run", "compact", "summarise"]
