"""`python -m manylora.cluster.supervisor FOLDER COMMAND...`: ties a server's life to its replica's.

It runs the command until its standard input is closed, and then removes the folder. The replica
holds the other end of that pipe. So even a replica that is killed frees its GPUs and its disk.
"""

import os
import shutil
import subprocess
import sys
import threading

_GRACE_SECONDS = 10  # between SIGTERM and SIGKILL


def supervise(folder: str, *command: str) -> int:
    """Run the command, and return its exit status."""

    def stop_when_input_closes() -> None:
        os.read(0, 1)
        server.terminate()
        try:
            server.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()

    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        threading.Thread(target=stop_when_input_closes, daemon=True).start()
        return server.wait()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    # Ray may kill a worker's children when the worker exits, but not its grandchildren. So the
    # work is done in a forked process, and this one only passes the exit status on.
    is_parent = os.fork() != 0
    if is_parent:
        _, wait_status = os.wait()
        sys.exit(os.waitstatus_to_exitcode(wait_status))
    sys.exit(supervise(*sys.argv[1:]))
