"""The one job: [train], record, certify, analyse, [export] and time. A `Source` gives its model and rows.

A stage whose file exists is skipped, and training and recording go on from their last save, so running a
job again resumes it.
"""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, final

from haltwise.core.policy import Policy
from haltwise.core.recorder import HIDDEN_BYTES
from haltwise.core.trajectories import Trajectories
from haltwise.experiments.analyse import analyse_records
from haltwise.experiments.folder import DELETE, check_file, differences
from haltwise.experiments.privacy import save_mistakes, without_texts
from haltwise.experiments.references import is_against, save_reference
from haltwise.experiments.results import Analysis, GenerationResult, log_entries, read_result, write_result
from haltwise.experiments.settings import AnalysisSettings
from haltwise.experiments.sources.base import Source
from haltwise.experiments.verify import check_model, check_policy, is_reported
from haltwise.inference.recording import Recording
from haltwise.inference.timing import Timing
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import log
from haltwise.utils.folders import claim
from haltwise.utils.storage import Json, read_json, read_tensors, write_json

Stage = Literal["record", "analyse", "time"]


@final
class Job:
    """One model's way through the stages, in its own folder."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.folder = source.folder

    def claim(self) -> None:
        """Tie the locked folder to this job, and discard what no longer follows from it."""
        source = self.source
        folder = self.folder
        stored = claim(folder.path, source.owner, source.changes)
        manifest = source.manifest() | {"analysis": source.analysis.model_dump(mode="json")}
        manifest |= {"reference": source.present.identity} if source.present else {}
        self._check_files()
        if stored is None:
            shutil.rmtree(folder.scratch, ignore_errors=True)  # it may have been made for other settings
        elif folder.policy.exists() or folder.analysis.exists():
            self._discard_outdated(stored, manifest)
        write_json(folder.path / source.owner.manifest, "run", manifest)
        if folder.analysis.exists() and folder.policy.exists() and source.has_model:
            check_model(folder, source.load_to_check)
            if source.keeps_texts and not folder.validation_texts.exists():
                source.keep_rows()

    def run(self, distributed: Distributed, until: Stage) -> None:
        """Take the job through this stage. Only a process that has its hardware to itself may time."""
        if not self.source.trains:
            self.claim()  # a model that exists is loaded only where its job runs
        if not self.folder.analysis.exists():
            self.source.train(distributed)
            self.record(distributed)
        if until == "record" or not distributed.is_main:
            return
        self.analyse()
        if until == "time":
            self.export()
            self.time()

    def record(self, distributed: Distributed) -> None:
        """Record the splits that have no file. Under torchrun, each process records a shard of them."""
        recordings = self.unfinished_recordings()
        if distributed.is_main:
            self._announce(recordings)
        if distributed.world_size > 1:
            distributed.barrier()  # all have read the parts before any writes more
            self.record_shard(recordings, distributed.rank, distributed.world_size)
            distributed.barrier()
        if not distributed.is_main:
            return
        for split in list(recordings):
            recording = recordings.pop(split)  # so that one record at a time is in memory
            if distributed.world_size > 1:
                recording.resume(self.folder.record(split))
            recording.finish(self.folder.record(split))
        check_model(self.folder, lambda dtype: self.source.runner)
        if self.source.keeps_texts:
            self.source.keep_rows()

    def record_shard(self, recordings: dict[str, Recording], rank: int, world_size: int) -> None:
        for split, recording in recordings.items():
            recording.save_shard(self.folder.record(split), rank, world_size)

    def unfinished_recordings(self) -> dict[str, Recording]:
        """The recording of each split that has no file, with the rows of its saved parts done."""
        source = self.source
        recordings = {}
        for split in source.split_names:
            if not self.folder.record(split).exists():
                # Gates are fitted and tested on hidden states, but never on the harder split's.
                hidden_bytes = 0 if split == "harder" else HIDDEN_BYTES
                options = source.options.readouts, source.options.batch_size, hidden_bytes
                recordings[split] = source.runner.recording(source.dataset(split), *options)
                recordings[split].resume(self.folder.record(split))
        return recordings

    def analyse(self) -> None:
        """Certify a policy unless the folder has one, and measure it and every readout on the test rows."""
        source = self.source
        folder = self.folder
        if folder.analysis.exists():
            return
        records = folder.records()
        references = source.references
        policy = None
        if records[0].loops > 1:
            if not folder.policy.exists():
                if references:
                    save_reference(folder, references["validation"])
                source.certify(records).save(folder.policy)
            policy = check_policy(folder, *records)
        # A policy that the user has put here may have another reference.
        reference = references["test"] if references and is_against(policy, references["test"]) else None
        analysis = analyse_records(
            records,
            source.analysis,
            policy,
            source.dataset("test"),
            reference=reference,
            refits=source.trains,
        )
        analysis = source.with_other_metrics(analysis, policy, records[1])
        analysis = replace(source.described(analysis, records), private=source.is_private)
        if analysis.private and source.keeps_texts:
            save_mistakes(folder, analysis)
        write_result(folder.analysis, without_texts(analysis))

    def export(self) -> None:
        if self.folder.policy.exists() and self.source.has_model:
            self.source.export(Policy.load(self.folder.policy))

    def time(self) -> None:
        if self.folder.policy.exists() and self.source.has_model:
            kept = read_result(self.folder.timing, Timing) if self.folder.timing.exists() else None
            timing = self.source.time(Policy.load(self.folder.policy), kept)
            if timing and timing != kept:
                write_result(self.folder.timing, timing)

    def _discard_outdated(self, stored: Json, manifest: Json) -> None:
        folder = self.folder
        now = manifest["analysis"]
        policy = folder.saved_policy()
        changes = _changed_analysis(stored.get("analysis") or _settings_of(policy, now), now)
        if not changes and stored.get("reference") != manifest.get("reference"):
            changes = [f"{now['against']} has changed"]
        if changes:
            log.warning(f"{folder.path}: {'; '.join(changes)}, so its policy and analysis are made again")
            self._discard_analysis()
            folder.policy.unlink(missing_ok=True)
            folder.reference.unlink(missing_ok=True)
        elif folder.analysis.exists() and not is_reported(policy, read_result(folder.analysis, Analysis)):
            log.info(f"{folder.policy} is not the policy that was analysed, so the analysis is made again")
            self._discard_analysis()
        elif folder.analysis.exists() and self._has_older_texts():
            folder.analysis.unlink()

    def _has_older_texts(self) -> bool:
        """Whether the analysis is from a release that kept the user's texts in it, and can be made again."""
        source = self.source
        folder = self.folder
        can_redo = source.has_model and all(folder.record(split).exists() for split in source.split_names)
        return can_redo and source.is_private and read_result(folder.analysis, Analysis).private is None

    def _discard_analysis(self) -> None:
        for file in (
            self.folder.timing,
            self.folder.generation,
            self.folder.position_policy,
            self.folder.analysis,
        ):
            file.unlink(missing_ok=True)

    def _check_files(self) -> None:
        folder = self.folder
        read_state = partial(read_tensors, kind="training state")
        check_file(folder.state, read_state, "delete that file to train from the start")
        if not folder.analysis.exists():
            check_file(folder.log, log_entries, "delete that file, which only the training curves need")
        # A run that has its analysis records nothing, whatever it lacks.
        both = "delete that file and analysis.json to have both made again"
        for split in self.source.split_names:
            check_file(folder.record(split), Trajectories.load, both if folder.analysis.exists() else DELETE)
        check_file(folder.policy, Policy.load)
        check_file(folder.analysis, partial(read_result, kind=Analysis))
        check_file(folder.diagnosis, partial(read_json, kind="summary"))
        check_file(folder.timing, partial(read_result, kind=Timing))
        check_file(folder.generation, partial(read_result, kind=GenerationResult))

    def _announce(self, recordings: dict[str, Recording]) -> None:
        files: list[Path] = [self.folder.record(split) for split in self.source.split_names]
        whole = [Trajectories.load(file) for file in files if file.exists()]
        total = sum(map(len, whole)) + sum(len(each.done) for each in recordings.values())
        left = sum(int((~each.done).sum()) for each in recordings.values())
        unit = (whole[0] if whole else next(iter(recordings.values()))).origin.unit
        if left:
            log.info(f"{left:,} of {total:,} {unit}s are left to record")


def _changed_analysis(before: Json, now: Json) -> list[str]:
    """Default targets follow from the summary, so they need no new analysis."""
    before = AnalysisSettings.parse(before).model_dump(mode="json")
    if now["targets"] is None:
        before["targets"] = None
    return [text for _, text in differences(before, now, "analysis.")]


def _settings_of(policy: Policy | None, now: Json) -> Json:
    """The settings of a folder whose manifest has none, as far as its policy tells them."""
    stored = (policy and policy.calibration) or {}
    known = {key: stored.get(key, now[key]) for key in ("max_drop", "confidence")}
    return known | {"mean_depth": stored.get("mean_depth_budget"), "by_position": stored.get("by_position")}
