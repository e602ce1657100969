"""The few Linux calls that the standard library lacks."""

import ctypes
import os
import platform
import struct
from typing import Any

from larm.sandbox.confinement.syscalls import NUMBERS

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

_CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)
_MACHINE = platform.machine()
_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype = ctypes.c_long


def call(name: str, *arguments: Any) -> int:
    """Make a system call. Integers go as they are; bytes and None go as pointers."""
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = _syscall(ctypes.c_long(NUMBERS[_MACHINE][name]), *words)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def drop_capabilities() -> None:
    """Give up root's powers for good: no_new_privs keeps an exec from bringing them back."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    call("capset", ctypes.create_string_buffer(_CAPABILITY_HEADER), bytes(24))
