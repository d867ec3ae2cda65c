"""The episodes of docs/alarms.md, found one sample at a time. Each is (first, last, is_open)."""

import itertools
import math

import numpy as np


def consecutive(excess, count):
    """`excess` (2, n) has T² and Q over their limits, and NaN where a sample has no verdict."""
    scored = [(i, max(own) > 1) for i, own in enumerate(excess.T) if not np.isnan(own[1])]
    runs = [list(run) for alarm, run in itertools.groupby(scored, lambda own: own[1]) if alarm]
    return [(run[0][0], run[-1][0], run[-1] == scored[-1]) for run in runs if len(run) >= count]


def excursions(values, level, usual, recovery):
    """Of one statistic: when each was found, its first and last sample, and when it was over."""
    level, usual = level**0.25, usual**0.25
    window, found, current = [usual] * 8, [], None
    surplus, stretch = 0, []
    for i, y in ((i, value**0.25) for i, value in enumerate(values) if not np.isnan(value)):
        window = [*window[1:], y]
        is_far = y > level + (level - usual) / 4
        if current is None:
            surplus = max(surplus + y - 1, 0)
            stretch = [*stretch, i] if surplus else []
            if y > 1 and (sum(window) / 8 > level or len(stretch) >= 6 * recovery):
                current, calm, since_far = (
                    [i, stretch[0], i, math.inf],
                    0,
                    0 if is_far else math.inf,
                )
                found.append(current)
            continue
        calm = max(calm + min((1 + usual - 2 * y) / (1 - usual), 2), 0)
        since_far = 0 if is_far else since_far + 1
        if calm == 0 and y > (level if since_far < 3 * recovery else 1):
            current[2] = i
        if calm >= recovery:
            current[3] = i
            current, surplus, stretch = None, 0, []
    return found


def learned(excess, level, usual, recovery):
    """The last three have an entry for T² and one for Q."""
    episodes = []
    both = sorted(itertools.chain(*map(excursions, excess, level, usual, recovery)))
    for found_at, first, last, over_at in both:
        if episodes and found_at <= episodes[-1][2]:
            episodes[-1][1:] = max(episodes[-1][1], last), max(episodes[-1][2], over_at)
        else:
            episodes.append([max(first, episodes[-1][1] + 1 if episodes else 0), last, over_at])
    return [(first, last, over_at == math.inf) for first, last, over_at in episodes]
