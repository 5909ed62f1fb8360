from apply.ranks import *  # noqa: F403
