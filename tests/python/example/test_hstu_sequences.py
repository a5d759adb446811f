"""The example's split, batches and metrics."""

import math
from itertools import islice

import numpy as np
import pytest
import torch

from hstu.errors import InputError
from hstu.evaluate import evaluate_most_popular, rank_targets, summarize_ranks
from hstu.ratings import Ratings
from hstu.sequences import PADDING, split_histories, training_batches
from hstu.synthetic import generate_ratings


def split(rows):
    return split_histories(Ratings.from_numbers(*np.array(rows).T))


def in_order(*users):
    return split([(u, item, t) for u, items in enumerate(users) for t, item in enumerate(items)])


def as_lists(histories):
    parts = histories.items.split(histories.lengths.tolist())
    return [part.tolist() for part in parts], histories.held_out.tolist()


def test_the_latest_item_is_held_out_whatever_the_row_order():
    rows = [(9, 30, 1), (9, 10, 2), (9, 40, 2), (9, 20, 3), (4, 20, 5), (4, 40, 6), (4, 10, 7)]
    for ordered in (rows, rows[::-1]):
        histories = split(ordered)
        assert as_lists(histories) == ([[2, 4], [3, 1, 4]], [1, 2])
        assert histories.times.tolist() == [5, 6, 1, 2, 2]


def test_a_repeat_does_not_leak_the_held_out_item():
    assert as_lists(in_order([1, 2, 3, 3, 1])) == ([[1, 2]], [3])


def test_users_with_too_few_items_are_left_out():
    assert as_lists(in_order([1, 2], [3, 2, 1], [2])) == ([[3, 2]], [1])
    with pytest.raises(InputError, match="3 different items or more, found at most 2"):
        in_order([1, 2, 2])


def test_batches_cover_every_transition_but_the_held_out_ones():
    histories = in_order([1, 2, 3, 4, 5, 6, 7], [8, 9, 10])
    pairs, negatives = set(), set()
    for batch in islice(training_batches(histories, batch=3, length=3, negatives=4, seed=0), 20):
        assert batch.negatives.shape == (3, 3, 4)
        real = batch.positives != PADDING
        pairs |= set(zip(batch.items[real].tolist(), batch.positives[real].tolist(), strict=True))
        negatives |= set(batch.negatives.flatten().tolist())
    assert pairs == {(1, 2), (2, 3), (3, 4), (4, 5), (5, 6), (8, 9)}
    assert negatives == set(range(1, 11))


def test_batches_depend_on_their_seed_alone():
    histories = split_histories(generate_ratings(users=20, items=50))

    def first_batch(seed, global_seed):
        torch.manual_seed(global_seed)
        return next(training_batches(histories, batch=4, length=8, negatives=4, seed=seed))

    assert all(map(torch.equal, first_batch(0, 1), first_batch(0, 2)))
    assert not any(map(torch.equal, first_batch(0, 1), first_batch(1, 1)))


def test_ties_and_nans_count_against_the_target():
    scores = torch.tensor([[1, 3, 2], [1, 3, 2], [5, 5, 0], [math.nan, 1, 2]])
    assert rank_targets(scores, torch.tensor([1, 0, 0, 0])).tolist() == [1, 3, 2, 3]


def test_metrics_of_known_ranks():
    metrics = summarize_ranks(torch.tensor([1, 3, 10, 11]))
    assert metrics.hr_at_10 == 0.75
    assert metrics.ndcg_at_10 == pytest.approx((1 + 0.5 + 0.289065) / 4)


def test_most_popular_skips_seen_items_and_counts_no_held_out_one():
    # Items 1 to 5 are in 3, 2, 1, 0 and 0 histories. The held-out items rank 1, 3 and 3.
    metrics = evaluate_most_popular(in_order([1, 2, 3], [1, 2, 4], [1, 3, 5]))
    assert metrics.hr_at_10 == 1
    assert metrics.ndcg_at_10 == pytest.approx((1 + 0.5 + 0.5) / 3)
