"""The order of steps for each command. No arithmetic, no printing."""
