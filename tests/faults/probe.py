"""A user's handler. Its effect is a line in `file`; then it waits until the file `until` exists."""

import os
import time

ACTION = "probe"


def run(firing):
    if path := firing.payload.get("file"):
        with open(path, "a") as file:
            file.write(f"{firing.id}\n")
    while "until" in firing.payload and not os.path.exists(firing.payload["until"]):
        time.sleep(0.1)
