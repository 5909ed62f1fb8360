"""What was taken for granted in reading a dataset, and what is left unclear."""

from __future__ import annotations

from typing import Literal, NamedTuple

from rlstats.datasets.reading import Reading


class Assumption(NamedTuple):
    text: str
    weight: Literal["detail", "matters", "doubt", "unclear", "ambiguous"] = "matters"
    """`inspect` lists all. Commands that read values tell what matters, and warn of a doubt.

    What is unclear stops a command that needs all fields to agree, and what is ambiguous stops any.
    """

    def stops(self, reading: Reading) -> bool:
        return self.weight == "ambiguous" or (
            self.weight == "unclear" and reading.strict and not reading.keys
        )


class Guess(NamedTuple):
    """How one store is read."""

    layout: str
    pattern: str | None = None
    rule: str | None = None
    steps: int | None = None
    assumptions: tuple[Assumption, ...] = ()
    lone_pattern: str | None = None
    """The pattern that its names fit as a single episode, which only other files can confirm."""
