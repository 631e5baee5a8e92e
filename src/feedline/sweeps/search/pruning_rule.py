"""A pruner's settings, with the defaults that depend on the number of steps."""

import math
from dataclasses import dataclass, replace

from feedline.sweeps.objective import Objective
from feedline.sweeps.runs.study import TrialRecord
from feedline.sweeps.settings.sections import PrunerSpec


@dataclass(frozen=True)
class PruningRule:
    name: str
    grace: int
    """The first report at which a trial may be pruned."""
    reduction: int = 3
    """ASHA keeps one in this many trials at each rung, and the rungs are this factor apart."""
    startup: int = 3
    """The median pruner needs this many complete trials."""
    is_implied: bool = False
    """Whether the sweep names no pruner, so that only reports in Optuna's form are judged."""
    has_even_rungs: bool = False
    """Whether ASHA has a rung at each multiple of `grace`."""

    def rung_after(self, rung: int) -> int:
        return rung + self.grace if self.has_even_rungs else rung * self.reduction

    def judges(self, record: TrialRecord, step: int, at: int | None) -> bool:
        """Whether a report is compared. A trial that names its steps is compared only at those."""
        if at is not None or self.is_implied:
            return at is not None
        return record.first_named is None or step < record.first_named


def pruning_rule(
    pruner: str | PrunerSpec | None, steps: int | None, objective: Objective
) -> PruningRule:
    if steps is None:  # These are Optuna's defaults.
        rule = PruningRule("median", grace=1, startup=5, is_implied=pruner is None)
    else:  # The first epochs favour a high learning rate more than a good one.
        rule = PruningRule("asha", grace=math.ceil(steps / (10 if objective.has_several else 5)))
    # A whole front passes each rung, so several metrics need more rungs to save as much.
    rule = replace(rule, has_even_rungs=objective.has_several)
    if isinstance(pruner, PrunerSpec):
        return replace(rule, **pruner.model_dump(exclude_none=True))
    return replace(rule, name=pruner or rule.name)
