"""Picks the entries of a database that every run tests."""

import random

import pytest


def with_seeded_share(cases, count):
    """Parameters for a dict from names to arguments. All but `count` of them are marked as manual."""
    chosen = random.Random(0).sample(sorted(cases), count)
    return [
        pytest.param(*arguments, id=name, marks=() if name in chosen else pytest.mark.manual)
        for name, arguments in cases.items()
    ]
