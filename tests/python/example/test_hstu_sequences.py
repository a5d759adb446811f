"""The example's split, batches, metrics and recommendations."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from hstu import evaluate as evaluation
from hstu.batches import Place, make_batch
from hstu.config import ModelConfig, TrainConfig
from hstu.errors import InputError
from hstu.evaluate import evaluate, model_scorer, popularity_scorer, rank_targets, summarize_ranks
from hstu.memory import peak_growth
from hstu.model import Recommender
from hstu.operators import load_operators
from hstu.ratings import Ratings
from hstu.recommend import history_of, recommend
from hstu.sequences import split_histories
from hstu.synthetic import generate_ratings

CONFIG = TrainConfig(ModelConfig(length=3, width=8, layers=1), batch=3, negatives=4)


def split(rows):
    return split_histories(Ratings.from_numbers(*np.array(rows).T))


def in_order(*users):
    return split([(u, item, t) for u, items in enumerate(users) for t, item in enumerate(items)])


def as_lists(histories):
    spans = zip(histories.starts, histories.starts + histories.lengths, strict=True)
    return [histories.items[a:b].tolist() for a, b in spans], histories.held_out.tolist()


def untrained(item_count):
    return Recommender(item_count, CONFIG.model, load_operators("torch"))


def test_the_latest_item_is_held_out_whatever_the_row_order():
    rows = [(9, 30, 1), (9, 10, 2), (9, 40, 2), (9, 20, 3), (4, 20, 5), (4, 40, 6), (4, 10, 7)]
    for ordered in (rows, rows[::-1]):
        histories = split(ordered)
        assert as_lists(histories) == ([[1, 3], [2, 0, 3]], [0, 1])
        assert histories.times.tolist() == [5, 6, 7, 1, 2, 2, 3]


def test_a_repeat_does_not_leak_the_held_out_item():
    assert as_lists(in_order([0, 1, 2, 2, 0])) == ([[0, 1]], [2])


def test_users_with_too_few_items_are_left_out():
    assert as_lists(in_order([0, 1], [2, 1, 0], [1])) == ([[2, 1]], [0])
    with pytest.raises(InputError, match="3 different items or more, found at most 2"):
        in_order([1, 2, 2])


@pytest.mark.parametrize(("history", "inputs"), [("whole", {0, 1, 2, 3, 4}), ("latest", {2, 3, 4})])
def test_batches_cover_the_transitions_but_not_the_held_out_ones(history, inputs):
    histories, config = in_order(range(7), [7, 8, 9]), replace(CONFIG, history=history)
    seen, drawn = set(), set()
    for step in range(20):
        runs, negatives, _ = make_batch(histories, config, Place(step, step))
        assert negatives.shape == (len(runs.items), 4)
        assert torch.equal(runs.next_items, runs.items + 1)
        assert torch.equal(runs.next_times, runs.times + 1)
        assert runs.positions.tolist() == [i for n in runs.offsets.diff() for i in range(n)]
        seen |= set(runs.items.tolist())
        drawn |= set(negatives.flatten().tolist())
    assert seen == inputs | {7}
    assert drawn == set(range(10))


def test_an_epoch_takes_every_user_in_an_order_of_its_own():
    histories, place, orders = in_order(*([u, 10, 11] for u in range(10))), Place(), [[], []]
    while place.epochs < 2:
        orders[place.epochs] += make_batch(histories, CONFIG, place).sequences.items.tolist()
        place = place.after_step(CONFIG.batch, histories.user_count)
    assert place == Place(steps=8, epochs=2)
    assert sorted(orders[0][:10]) == sorted(orders[1][:10]) == list(range(10))
    assert orders[0] != orders[1]


def test_batches_depend_on_their_seed_alone():
    histories = split_histories(generate_ratings(users=20, items=50))

    def first_batch(seed, global_seed):
        torch.manual_seed(global_seed)
        runs, negatives, dropout_seed = make_batch(histories, replace(CONFIG, seed=seed), Place())
        return runs.items, negatives, torch.tensor(dropout_seed)

    assert all(map(torch.equal, first_batch(0, 1), first_batch(0, 2)))
    assert not any(map(torch.equal, first_batch(0, 1), first_batch(1, 1)))


def test_ties_and_nans_count_against_the_target():
    scores = torch.tensor([[1, 3, 2], [1, 3, 2], [5, 5, 0], [math.nan, 1, 2]])
    assert rank_targets(scores, torch.tensor([1, 0, 0, 0])).tolist() == [1, 3, 2, 3]


def test_metrics_of_known_ranks():
    assert summarize_ranks(torch.tensor([1, 10, 15, 63, 201])) == pytest.approx(
        {
            "hr_at_10": 2 / 5,
            "hr_at_50": 3 / 5,
            "hr_at_200": 4 / 5,
            "ndcg_at_10": (1 + 0.289065) / 5,
            "ndcg_at_50": (1 + 0.289065 + 1 / 4) / 5,
            "ndcg_at_200": (1 + 0.289065 + 1 / 4 + 1 / 6) / 5,
            "mrr": (1 + 1 / 10 + 1 / 15 + 1 / 63 + 1 / 201) / 5,
        }
    )


def test_most_popular_skips_seen_items_and_counts_no_held_out_one():
    # Items 1 to 5 are in 3, 2, 1, 0 and 0 histories. The held-out items rank 1, 3 and 3.
    histories = in_order([1, 2, 3], [1, 2, 4], [1, 3, 5])
    metrics = evaluate(popularity_scorer(histories), histories, CONFIG)
    assert metrics["mrr"] == pytest.approx((1 + 1 / 3 + 1 / 3) / 3)


@pytest.mark.parametrize(("history", "rank"), [("whole", 1), ("latest", 4)])
def test_only_the_papers_protocol_offers_forgotten_items_again(history, rank):
    histories, config = in_order(range(7)), replace(CONFIG, history=history)
    assert evaluate(lambda _: -torch.arange(7.0)[None], histories, config)["mrr"] == 1 / rank


def test_a_users_scores_do_not_depend_on_the_others():
    histories = in_order(range(7), [7, 8, 9], [3, 1, 4, 5])
    score = model_scorer(untrained(10), histories)
    alone = torch.cat([score(np.array([user])) for user in range(3)])
    torch.testing.assert_close(score(np.arange(3)), alone)


def test_evaluation_never_holds_every_users_scores(monkeypatch):
    monkeypatch.setattr(evaluation, "SCORES_PER_PASS", 2**18)

    def peak(users, items):
        histories = split_histories(generate_ratings(users=users, items=50, longest=12))
        histories = replace(histories, item_count=items)
        score = model_scorer(untrained(items), histories)
        return peak_growth(lambda: evaluate(score, histories, CONFIG), torch.device("cpu"))

    assert peak(128, 2**14) < 1.1 * peak(64, 2**13)


@pytest.mark.parametrize(("rated", "count"), [(1, 10), (6, 10), (17, 3), (20, 0)])
def test_recommendations_are_the_best_of_the_unrated_items(rated, count):
    rows = [(5, item, item) for item in range(rated)] + [(6, item, 0) for item in range(20)]
    user = history_of("5", Ratings.from_numbers(*np.array(rows).T))
    model = untrained(20)
    scores = model_scorer(model, user)(np.array([0]))[0]
    assert recommend(model, user) == sorted(range(rated, 20), key=lambda i: -scores[i])[:count]
