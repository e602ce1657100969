"""Runs the command line as an ordinary user, even where Python lives in root's closed home."""

import os
import sys
from pathlib import Path

import larm
from larm.sandbox.confinement import namespaces

NOBODY = 65534


def open_the_way_to(folders):
    """In a private mount namespace, cover each closed folder above these with an open one."""
    namespaces.kernel.call("unshare", 0x20000)
    namespaces.mount("none", Path("/"), flags=0x44000)
    handles = {folder: os.open(folder, os.O_PATH) for folder in folders}
    for folder, handle in handles.items():
        closed = [each for each in folder.parents if each.exists() and not each.stat().st_mode & 1]
        if closed:
            namespaces.mount("tmpfs", closed[-1], "tmpfs")
        if not folder.exists():
            namespaces.bind(Path(f"/proc/self/fd/{handle}"), folder)


if __name__ == "__main__":
    os.umask(0o022)
    open_the_way_to([Path(sys.base_prefix), Path(larm.__file__).parents[1], Path(sys.prefix)])
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], {"PATH": os.environ["PATH"]})
