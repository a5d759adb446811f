"""Recommends new items to one user, from all that the user has rated."""

import numpy as np
import torch

from hstu.errors import InputError
from hstu.evaluate import model_scorer
from hstu.ids import find_code
from hstu.model import Recommender
from hstu.ratings import Ratings
from hstu.sequences import Histories, in_time_order

RECOMMENDED = 10
# The model asks when the next item is rated. Today's date may be decades past all that it learnt.
SECONDS_TO_NEXT = 60


def history_of(typed: str, ratings: Ratings) -> Histories:
    """That user alone, however few the ratings, with the item to come as the held-out one."""
    user = find_code(ratings.user_ids, typed)
    if user is None:
        some = ", ".join(ratings.user_ids[:3])
        raise InputError(f"--recommend {typed}: no such user; the ratings have ids such as {some}")
    theirs, item_count = ratings.users == user, len(ratings.item_ids)
    columns = ratings.users[theirs], ratings.items[theirs], ratings.times[theirs]
    _, items, times = in_time_order(*columns, item_count)
    events = np.append(items, 0), np.append(times, times[-1] + SECONDS_TO_NEXT)
    return Histories(*events, np.array([0]), np.array([len(items)]), item_count)


def recommend(model: Recommender, user: Histories) -> list[int]:
    """The codes of the best items that `user`, from `history_of`, has not rated; best first."""
    scores = model_scorer(model, user)(np.array([0]))[0].cpu()
    scores[torch.from_numpy(user.items[:-1])] = -torch.inf
    unseen = user.item_count - int(user.lengths[0])
    return scores.topk(min(RECOMMENDED, unseen)).indices.tolist()
