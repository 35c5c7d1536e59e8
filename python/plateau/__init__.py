"""Marks for `harness watch`. Outside the harness they do nothing."""

from __future__ import annotations

import ctypes

__all__ = ["call", "round"]

_process = ctypes.CDLL(None)
_call = getattr(_process, "plateau_call", None)
_round = getattr(_process, "plateau_round", None)


def call(label: str = "call", tokens: int = 0) -> None:
    """Marks the end of a call that handled `tokens`. Reports show the label."""
    if _call is not None:
        _call(label.encode(errors="replace"), ctypes.c_size_t(tokens))


def round() -> None:
    """Marks a point at which the program should be back in the same state."""
    if _round is not None:
        _round()
