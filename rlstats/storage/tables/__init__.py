"""Read parquet and Arrow tables: plain ones, and the datasets of LeRobot and Minari."""
