"""Adapters for other libraries, a module each."""
