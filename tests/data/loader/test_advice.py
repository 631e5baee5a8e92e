"""The rules of the advice, on made-up numbers."""

import re

import pytest

from feedline.common import stages
from feedline.data.loader.advice import Measured, Setup, advise, advise_of_rank

ROWS, FILES, STEPS = stages.ROWS, stages.FILES, stages.STEPS
WAIT, BLOCK = {stages.FOR_WORKERS: 50.0}, {stages.FOR_BLOCK: 50.0}
FREE, FULL = {"used": 2.0, "free": 6.0}, {"used": 2.0, "free": 0.0}

CASES = {
    "no workers": ({ROWS: 75}, FREE, Setup(), r"75%.*fetch \(.*__getitem__.*num_workers=3\."),
    "a short wait": ({stages.COLLATE: 12}, FREE, Setup(), "in collate.*num_workers=1"),
    "busy workers": (
        WAIT,
        FREE | {"workers": {stages.TRANSFORM: 150, ROWS: 40}},
        Setup(2),
        "in transform.*2 workers cannot keep up, and cores are free.*num_workers=4",
    ),
    "few free cores": (
        {stages.FOR_WORKERS: 90},
        {"workers": {ROWS: 200}, "used": 2, "free": 1.2},
        Setup(2),
        "num_workers=3",
    ),
    "no free core": (WAIT, FULL | {"workers": {ROWS: 200}}, Setup(2), "No core is free"),
    "workers that sleep need no core": (
        WAIT,
        {"workers": {ROWS: 200}, "used": 0.1, "free": 0},
        Setup(2),
        "little CPU.*num_workers=4",
    ),
    "uneven batches": (
        WAIT,
        FREE | {"workers": {ROWS: 60}, "batches": 1000, "squares": 50},
        Setup(2),
        "often idle.*prefetch_factor",
    ),
    "idle workers with even batches": (
        WAIT,
        FREE | {"workers": {ROWS: 55}, "batches": 1000, "squares": 3.1},
        Setup(4),
        "more would not help",
    ),
    "tiny batches": (
        WAIT,
        FREE | {"workers": {ROWS: 10}, "batches": 100_000},
        Setup(2),
        "in transfer.*num_workers=0",
    ),
    "batches that are ready, from workers with time to spare": (
        WAIT,
        FREE | {"workers": {ROWS: 350}, "batches": 10_000, "handover": 45},
        Setup(7),
        "in transfer.*already made",
    ),
    "short batches that the loop could not make in time": (
        WAIT,
        FREE | {"workers": {ROWS: 150}, "batches": 200_000, "handover": 45},
        Setup(8),
        "already made",
    ),
    "busy workers hand over late": (
        WAIT,
        FREE | {"workers": {ROWS: 190}, "batches": 10_000, "handover": 45},
        Setup(2),
        "num_workers=4",
    ),
    "short passes": (WAIT, FREE | {"turnover": 40}, Setup(2), "persistent_workers=True"),
    "short passes of persistent workers": (
        WAIT,
        FREE | {"turnover": 40, "workers": {ROWS: 150}},
        Setup(2, is_persistent=True),
        "in fetch.*num_workers=4",
    ),
    "first batches": (
        WAIT,
        FREE | {"turnover": 5, "first_batches": 40, "workers": {ROWS: 250}},
        Setup(8),
        "first batch of each pass.*repeat=True",
    ),
    "a trial": ({ROWS: 50}, FREE, Setup(may_share=True), "fl.cached.*outside the trials"),
    "a trial's transform is not cached": (
        {stages.TRANSFORM: 50},
        FREE,
        Setup(may_share=True),
        "num_workers",
    ),
    "a stream": ({ROWS: 50}, FREE, Setup(is_stream=True), "iterating.*only its own part"),
    "ray": ({ROWS: 50}, FREE, Setup(takes_workers=False), "cannot run it in workers"),
    "a table": ({ROWS: 50}, FREE, Setup(gathers=True), "copying the rows.*narrower columns"),
    "a sampler": ({stages.SAMPLER: 50}, FREE, Setup(2), r"\(the sampler\)"),
    "slow storage": (BLOCK, {"background": {FILES: 400, STEPS: 30}}, Setup(), "fetch.*storage"),
    "slow steps": (BLOCK, {"background": {FILES: 30, STEPS: 200}}, Setup(), "process.*cached"),
    "blocks that queue for a core": (
        BLOCK,
        {"background": {FILES: 250, STEPS: 200, stages.FOR_STEPS: 350}},
        Setup(),
        "in process",
    ),
    "a fetch that is hidden is not blamed": (
        {stages.TRANSFORM: 30, stages.FOR_BLOCK: 1},
        FREE | {"background": {FILES: 300}},
        Setup(),
        "in transform",
    ),
    "workers that wait for blocks": (
        WAIT,
        {"workers": {stages.FOR_BLOCK: 180, ROWS: 20}, "background": {FILES: 400}},
        Setup(2),
        "fetch.*storage",
    ),
    "a small cache": (
        {FILES: 50},
        {"made": 3000, "remade": 2000},
        Setup(),
        "Of 3,000 blocks, 2,000 had been made before.*cache_limit",
    ),
    "a small cache slows the copying": (
        {ROWS: 60, stages.FOR_BLOCK: 25},
        {"background": {FILES: 170}, "made": 115, "remade": 79},
        Setup(gathers=True),
        "cache_limit",
    ),
    "a few blocks made twice": ({FILES: 50}, {"made": 3000, "remade": 20}, Setup(), "storage"),
    "a device": ({stages.TRANSFER: 50}, FREE, Setup(), "in transfer.*fewer bytes"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_advice_names_the_cause_and_its_remedy(case):
    loop, numbers, setup, expected = CASES[case]
    assert re.search(expected, advise(Measured(100.0, loop, **numbers), setup))


@pytest.mark.parametrize(("elapsed", "waiting"), [(100, 9), (0.04, 0.04), (0, 0)])
def test_a_loop_that_hardly_waits_gets_none_however_much_is_done_beside_it(elapsed, waiting):
    beside = {"workers": {ROWS: 400}, "background": {FILES: 400}, "made": 90, "remade": 80}
    assert advise(Measured(elapsed, {ROWS: waiting}, **beside), Setup(4)) is None


def test_a_rank_is_blamed_only_if_it_waits_clearly_longer():
    assert advise_of_rank(0.02, 0.5, "Rank 3 waits.").startswith("Rank 3 waits. This rank")
    assert advise_of_rank(0.4, 0.5, "Rank 3 waits.") is None
    assert advise_of_rank(0.04, 0.11, "Rank 3 waits.") is None
