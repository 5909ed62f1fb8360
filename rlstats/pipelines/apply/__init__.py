"""`rlstats.apply`."""

from rlstats.pipelines.apply.run import apply

__all__ = ["apply"]
