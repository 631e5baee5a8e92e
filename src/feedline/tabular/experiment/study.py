"""What a table's run adds to the journal: extra trainings, and what is found after the trials."""

from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.folder import Entry
from feedline.sweeps.runs.study import Study, TrialRecord
from feedline.tabular.training.findings import InputImportance, ShuffledInputs

CONTROL = "control"
"""The kind of record that trains with the best trial's parameters on shuffled labels."""
FINAL_FIT = "final_fit"
"""The kind of record that trains with the parameters of an ensemble's member on all rows."""


class TableStudy(Study):
    ensemble: Entry | None = None
    """The last `ensemble` entry, unless the complete trials have changed since."""

    @property
    def control(self) -> TrialRecord | None:
        """The best trial's control."""
        return self.best and self.unranked.get((CONTROL, self.best.number))

    @property
    def test(self) -> Metrics | None:
        """The best trial's metrics on the test rows, once it has been tested."""
        entry = self.best and self.best.attrs.get("test")
        return entry["metrics"] if entry else None

    @property
    def importance(self) -> dict[str, InputImportance]:
        """For each label, the inputs that matter to the best trial, once they are known."""
        entry = self.best and self.best.attrs.get("importance")
        return {
            label: InputImportance(**own | {"inputs": [ShuffledInputs(**i) for i in own["inputs"]]})
            for label, own in (entry["labels"] if entry else {}).items()
        }

    def apply(self, entry: Entry) -> TrialRecord:
        record = super().apply(entry)
        match entry["event"]:
            case "ensemble":
                self.ensemble = entry
            case "end" if record.is_ranked and record.state == "complete":
                self.ensemble = None
            case "retrain" if record.is_ranked:
                self.ensemble = None
                record.attrs.pop("test", None)
                record.attrs.pop("importance", None)
        return record
