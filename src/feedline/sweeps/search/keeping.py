"""`search.keep`: deleting the weights of the trials that no longer matter."""

from feedline.sweeps.runs.study import Study, TrialRecord, entry_for
from feedline.sweeps.search.workload import Workload


class WeightKeeper:
    """Listens to a sweep. The journal has each `discard`, so that no loss is taken for damage."""

    def __init__(self, workload: Workload, study: Study, keep: int) -> None:
        self._workload, self._study, self._keep = workload, study, keep
        self._holders = list(filter(_has_weights, study.trials.values()))
        for record in study.trials.values():
            if "discard" in record.attrs:  # A kill may have come between the entry and the files.
                study.folder.remove_weights(record)

    def advanced(self, record: TrialRecord, steps: int | None) -> None:
        """A running trial has no weights yet."""

    def ended(self, record: TrialRecord, study: Study) -> None:
        if record.is_ranked and _has_weights(record):
            self._holders.append(record)
            self.discard()

    def discard(self) -> None:
        study = self._study
        kept = {*sorted(self._holders, key=study.rank)[: self._keep], *self._workload.needed()}
        kept.update(study.front)
        entries = [entry_for(record, "discard") for record in self._holders if record not in kept]
        self._holders = [record for record in self._holders if record in kept]
        for record in study.log(entries):
            study.folder.remove_weights(record)


def _has_weights(record: TrialRecord) -> bool:
    is_kept = record.state == "complete" and "discard" not in record.attrs
    return is_kept and record.attrs["end"].get("files") != 0
