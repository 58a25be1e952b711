"""What `run --listen` serves over HTTP."""
