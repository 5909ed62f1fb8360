"""Arrays in files, behind one small protocol. Nothing here knows what an episode is."""
