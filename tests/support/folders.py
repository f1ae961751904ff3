"""Folders that are slow to fill, and that pytest-xdist's workers therefore share."""

import fcntl
import os
import shutil


def built_once(tmp_path_factory, name, build):
    """The folder that `build(folder)` has filled, for whichever worker asked first."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with open(folder.with_suffix(".lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done := folder.with_suffix(".done")).exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            done.touch()
    return folder
