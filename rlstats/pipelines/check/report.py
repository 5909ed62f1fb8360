"""Released pickles name this module."""

from rlstats.diagnosis.report import CheckReport, Comparison, Finding, Place

__all__ = ["CheckReport", "Comparison", "Finding", "Place"]
