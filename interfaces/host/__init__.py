"""The machine that it runs on: local servers, systemd and the single file."""
