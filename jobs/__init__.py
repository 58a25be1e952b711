"""What a job is: its fields, schedule text, durations, payloads and errors. No I/O."""
