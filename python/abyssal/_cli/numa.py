"""The machine's NUMA nodes."""

import os
from pathlib import Path


def nodes(folder: Path = Path("/sys/devices/system/node")) -> list[list[int]]:
    """The processors of each node that has any which this process may use."""
    allowed = os.sched_getaffinity(0)
    found = (
        sorted(allowed & {int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")})
        for node in folder.glob("node[0-9]*")
    )
    return sorted(filter(None, found))
