"""Typed methods over the named queries. Nothing above this package sees a positional row."""
