"""Other tools' statistics files. The command line lists their names here, without importing NumPy."""

READABLE = ("lerobot", "openpi", "groot", "openvla", "octo", "robomimic", "d3rlpy")
WRITABLE = (*READABLE, "act", "npz", "csv")
