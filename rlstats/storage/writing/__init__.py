"""Write a copy of a store in which some arrays are new. Writers know nothing of fields or statistics."""
