"""The rlstats command: each command parses, makes one library call and renders."""
