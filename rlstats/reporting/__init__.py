"""The work of `rlstats report`: one HTML page that shows episodes, and what a check found in them."""
