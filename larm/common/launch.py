"""What the launcher says of this job, for code that does not import torch."""

import os


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def ranks_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def cores_for_this_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // ranks_on_this_node())
