"""A user's handler that does nothing, so that all its time is the scheduler's."""

ACTION = "bench"


def run(firing):
    return None
