"""Exceptions for pointwise ops, reductions, sorting and indexing."""

TOLERANCES = {}

INVARIANTS = {}
