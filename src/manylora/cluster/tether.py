"""`python -m manylora.cluster.tether FOLDER COMMAND...` runs a command while its input is open.

A replica that is killed thus frees its GPUs, and its folder is removed.
"""

import os
import shutil
import subprocess
import sys
import threading

_FAREWELL_SECONDS = 10


def main(folder: str, *command: str) -> int:
    def end_with_input() -> None:
        os.read(0, 1)
        server.terminate()
        try:
            server.wait(_FAREWELL_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()

    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        threading.Thread(target=end_with_input, daemon=True).start()
        return server.wait()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    if os.fork():  # Ray may kill a worker's children as it exits, but not theirs
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    sys.exit(main(*sys.argv[1:]))
