"""What the daemon does for every handler: it keeps the promise, runs threads and logs."""
