"""The files that rlstats defines, and those of other tools."""
