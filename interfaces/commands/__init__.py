"""The `scheduler` command: one file per group of subcommands, and what they share."""
