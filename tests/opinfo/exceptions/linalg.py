"""Exceptions for matrix products, linear algebra, FFTs and special functions."""

TOLERANCES = {}

INVARIANTS = {}
