"""Read parquet and Arrow tables: LeRobot's and Minari's."""
