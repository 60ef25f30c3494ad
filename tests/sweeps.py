"""Chooses the tests of a quick run. All run with `--everything`, as does a test that is named."""

import random
from collections import defaultdict


def left_out(items):
    """The tests marked `slow`, and all but `n` cases of each that is marked `sample(n)`."""
    slow = {item for item in items if item.get_closest_marker("slow")}
    sweeps = defaultdict(list)
    for item in items:
        if item not in slow and item.get_closest_marker("sample"):
            sweeps[item.function].append(item)
    for cases in sweeps.values():
        (size,) = cases[0].get_closest_marker("sample").args
        slow.update(most_varied_first(cases)[size:])
    return slow


def most_varied_first(cases):
    """Each next case has the most values that none before it has. The test's name seeds the ties."""
    rest, ordered, seen = list(cases), [], set()
    random.Random(cases[0].originalname).shuffle(rest)
    values = {case: _values(case, cases) for case in cases}
    while rest:
        best = max(rest, key=lambda case: len(values[case] - seen))
        rest.remove(best)
        ordered.append(best)
        seen |= values[best]
    return ordered


def _values(case, cases):
    """Each parameter's value, known by the first case that has it, since not all can be hashed."""
    return {
        (name, next(i for i, other in enumerate(cases) if other.callspec.params[name] is value))
        for name, value in case.callspec.params.items()
    }
