"""Read, lock and publish files. Nothing here knows what an array is."""
