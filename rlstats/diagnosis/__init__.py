"""What `check` looks for, and the findings that it makes of it."""
