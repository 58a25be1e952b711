"""People: the `scheduler` command."""
