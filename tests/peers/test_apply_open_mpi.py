from pipelines.apply.ranks import *  # noqa: F403
