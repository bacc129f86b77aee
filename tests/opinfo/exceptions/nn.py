"""Exceptions for torch.nn."""

TOLERANCES = {}

INVARIANTS = {}
