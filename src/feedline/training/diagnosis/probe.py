"""The diagnosis for an experiment: before its trials start, and after one of them has raised."""

import re

import torch

from feedline.encoding.schema import Fold
from feedline.errors import ExperimentError, FeedlineError, ModelError
from feedline.training.config import TrialConfig
from feedline.training.diagnosis.dry_run import DryRun
from feedline.training.diagnosis.lines import line_of
from feedline.training.diagnosis.report import quote, report
from feedline.training.findings import Probe
from feedline.usercode import Code


def probe(
    config: TrialConfig, fold: Fold, code: Code, *, device: torch.device | str, workers: int = 1
) -> Probe:
    """Take a new model through one step of training and an evaluation, on a few real rows.

    Raises a ModelError or an ExperimentError that explains the first failure or silent mistake.
    Values are judged before the step, so no learning rate is too large. `workers` is the number of
    ranks that share a batch. The global random generators are left as they were.
    """
    dry_run = DryRun(config, fold, code, torch.device(device), workers)
    try:
        return dry_run.run()
    except ExperimentError:
        raise
    except SystemExit as error:
        where = f"{line}: " if (line := line_of(error)) else ""
        raise ModelError(
            f"{where}the model ended the program with {error!r}. Remove that call, or raise an "
            "exception to fail the trial."
        ) from error
    except Exception as error:
        raise ModelError(str(dry_run.report(error))) from error


def explain_failure(
    error: Exception, config: TrialConfig, fold: Fold, code: Code, device: torch.device | str
) -> str:
    """Say why a trial raised `error`, in a paragraph that starts with the user's file and line."""
    line = line_of(error)
    where = f"{line}: " if line else ""
    if isinstance(error, FeedlineError):
        return where + " ".join(str(error).split())
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
        return (
            f"{where}Memory ran out on {device} at a batch size of {config.batch_size}. Use a "
            f"smaller batch or model, or fewer --jobs. {quote(error)}"
        )
    found = report(error, subject="The trial")
    # A traceback does not show an operation's arguments. A dry run does, if it fails alike.
    is_users = line is not None and "raise " in line.text
    if type(error) in (RuntimeError, IndexError) and not is_users and not found.fault.fix:
        dry_run = DryRun(config, fold, code, torch.device(device))
        try:
            dry_run.run()
        except Exception as again:
            if _are_alike(again, error):
                found = dry_run.report(again)
    return found.paragraph()


def _are_alike(first: Exception, second: Exception) -> bool:
    """Return whether two errors differ in their figures at most."""
    wordings = {re.sub(r"\d+", "", str(error)) for error in (first, second)}
    return len(wordings) == 1 and line_of(first) == line_of(second)
