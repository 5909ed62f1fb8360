"""How `apply` makes a copy: what changes, where it goes, and the resumable steps that write it."""
