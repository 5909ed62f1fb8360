"""Write the chosen steps of a dataset in any of the layouts that trainers read."""
