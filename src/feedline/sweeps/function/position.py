"""Whether a function that is restarted from a checkpoint would reach the same batch again."""

_MISCOUNTED = (
    "A trial reads trial.step, which counts reports, but does not report once for each pass over "
    "its loader. If it loops with `range(trial.step, epochs)`, a resume will skip or repeat "
    "epochs. Loop with `while loader.epoch < epochs`."
)
_LEFT_EARLY = (
    "A trial leaves a pass over its tracked loader before the end. A resume continues in the "
    "middle of a pass, where enumerate and islice count from 0 again, so its batches may differ. "
    "Break by `loader.current.step`, and look at a first batch with `loader.peek()`."
)


class LoopPosition:
    """What a function has read of its position, and where it stands between its reports.

    One that loops by `trial.step` returns to the first batch after a report. If that batch begins
    an epoch, the loader can take it to any other batch of that epoch. Nothing takes it into a
    second pass before the next report, or into the middle of `for _ in range(100): next(batches)`.
    """

    def __init__(self) -> None:
        self.reads_step = self.reads_epoch = self.tracks_dict = self.has_resumed = False
        self.reads_current = self.is_in_pass = False
        self._follows_report, self._in_first_pass = True, False
        self._reports_in_pass: int | None = None

    @property
    def is_known(self) -> bool:
        return self.reads_step or self.reads_epoch or self.tracks_dict or self.has_resumed

    def reported(self) -> None:
        self._follows_report, self._in_first_pass = True, False
        if self._reports_in_pass is not None:
            self._reports_in_pass += 1

    def before_batch(self, *, begins_pass: bool, endless: bool) -> tuple[bool, str | None]:
        """Return whether the function can resume at this batch, and any warning for the user."""
        advice = None
        loops_by_step = self.reads_step and not self.reads_epoch
        follows_report, self._follows_report = self._follows_report, False
        if begins_pass:
            if self.is_in_pass and not self.reads_current:
                advice = _LEFT_EARLY
            elif loops_by_step and self._reports_in_pass not in (None, 1):
                advice = _MISCOUNTED
            self.is_in_pass = not endless
            self._in_first_pass, self._reports_in_pass = follows_report and not endless, 0
        return follows_report or self._in_first_pass or not loops_by_step, advice
