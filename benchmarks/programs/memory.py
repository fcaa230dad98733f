import resource
from pathlib import Path


def megabytes():
    """The resident size of this process. Linux only."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 1e6
