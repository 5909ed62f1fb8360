"""Settings for property tests: the same examples each time, and no limit on how long one may take."""

from hypothesis import HealthCheck, settings


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
