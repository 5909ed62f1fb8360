"""`PriorityIndex`, its build and its folder."""
