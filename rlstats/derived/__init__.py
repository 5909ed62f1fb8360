"""What a model sees in place of stored actions: chunks, deltas and relative poses."""
