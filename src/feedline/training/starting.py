"""Starting trials, afresh or from their checkpoints, and saying why one cannot go on."""

import traceback
from collections.abc import Mapping, Sequence

from feedline.encoding.encoded import Fold
from feedline.errors import RunError
from feedline.training.cohort import Solo
from feedline.training.events import Event, Failed, Remark, Unfused
from feedline.training.fused.cohort import Fused
from feedline.training.fused.stack import why_not_fusable
from feedline.training.learner import Diverged
from feedline.training.place import Place
from feedline.training.recipe import Recipe
from feedline.training.trial import Course, Pacer, Standing, advance, diverged
from feedline.usercode import Code


def run_trials(
    recipes: Sequence[Recipe],
    checkpoints: Mapping[int, bytes],
    folds: Sequence[Fold],
    code: Code,
    place: Place,
    pacer: Pacer,
    *,
    fuse: bool = False,
    catch: bool = True,
) -> Course:
    """Train until every trial has ended, or until the pacer stops them with a checkpoint.

    A trial that raises ends as `Failed`, or as `Unfused` if it was fused, unless `catch` is false.
    """
    standings, remarks = _restored(recipes, checkpoints)
    if remarks:
        yield remarks
    # A kill between the files of one checkpoint leaves fused trials at different steps.
    groups: dict[object, list[Standing]] = {}
    for standing in standings:
        key = Fused.position(standing.restored) if fuse else standing.recipe.number
        groups.setdefault(key, []).append(standing)

    for group in groups.values():
        recipe, state = group[0].recipe, group[0].restored
        try:
            if fuse:
                states = [standing.restored for standing in group] if state else []
                fused = Fused([standing.recipe for standing in group], folds, code, place, states)
                yield from advance(fused, group, place, pacer)
            else:
                yield from advance(Solo(recipe, folds, code, place, state), group, place, pacer)
        except Diverged as error:
            yield [diverged(recipe.number, error)]
        except Exception as error:
            # The other ranks may be waiting for this one, and only their engine can end them.
            if not catch or place.world_size > 1:
                raise
            if fuse:
                yield [Unfused(each.recipe.number, why_not_fusable(error)) for each in group]
            else:
                yield [failure(error, recipe, folds[0], code, place)]
        if place.any(pacer.stopping()):
            return


def _restored(
    recipes: Sequence[Recipe], checkpoints: Mapping[int, bytes]
) -> tuple[list[Standing], list[Event]]:
    standings = [Standing(recipe) for recipe in recipes]
    remarks: list[Event] = []
    for index, recipe in enumerate(recipes):
        if recipe.number in checkpoints:
            try:
                standings[index] = Standing.restore(recipe, checkpoints[recipe.number])
            except RunError as error:
                remarks.append(
                    Remark(
                        f"The checkpoint of trial {recipe.number} cannot be used: {error}. "
                        "The trial starts over, and comes to the same result."
                    )
                )
    return standings, remarks


def failure(error: Exception, recipe: Recipe, fold: Fold, code: Code, place: Place) -> Failed:
    from feedline.training.diagnosis.probe import explain_failure

    reason = explain_failure(error, recipe, fold, code, place.device)
    return Failed(recipe.number, reason, "".join(traceback.format_exception(error)))
