"""Sets up glibc's heap for a process whose large tensors live on the CPU."""

import ctypes
import functools
import mmap
import platform
import resource
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_NEVER = -1
_MOST_IN_HUGE_PAGES = 8 << 30


@functools.cache
def tune_heap() -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    # Otherwise each large tensor is mapped anew, and the kernel zeroes it page by page.
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
    if not _addresses_are_rationed():
        _use_huge_pages(libc, min(_MOST_IN_HUGE_PAGES, psutil.virtual_memory().total // 2))


def _addresses_are_rationed() -> bool:
    """By `ulimit -v`, or by a kernel that counts them as memory even while they are unused."""
    overcommit = Path("/proc/sys/vm/overcommit_memory")
    is_strict = overcommit.exists() and int(overcommit.read_text()) == 2
    return is_strict or resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def _use_huge_pages(libc: ctypes.CDLL, size: int) -> None:
    """Grows the heap by addresses that take no memory until tensors come to use them.

    In huge pages, they cause fewer page faults and TLB misses.
    """
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        first_page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(first_page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
