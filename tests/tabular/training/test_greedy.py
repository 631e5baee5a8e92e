import numpy as np

from feedline.tabular.training.greedy import select


def squared_errors(errors):
    return lambda picks: np.square((picks @ errors + errors) / (picks.sum() + 1)).mean(axis=1)


def test_candidates_are_picked_again_and_useless_ones_never():
    errors = np.array([[1.0, 1.0], [-3.0, -3.0], [9.0, 9.0]])
    assert select(3, squared_errors(errors)).tolist() == [0.75, 0.25, 0]


def test_the_first_wins_ties():
    assert select(3, squared_errors(np.ones((3, 4)))).tolist() == [1, 0, 0]


def test_the_mean_is_never_worse_than_the_first():
    for seed in range(50):
        random = np.random.default_rng(seed)
        errors = random.normal(size=(6, 5)) + random.normal(size=5)
        weights = select(6, squared_errors(errors))
        assert np.isclose(weights.sum(), 1)
        assert np.square(weights @ errors).mean() <= np.square(errors[0]).mean()
