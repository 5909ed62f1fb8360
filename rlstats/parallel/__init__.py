"""Threads, processes and MPI ranks. Nothing here knows about statistics."""
