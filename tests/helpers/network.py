"""Multi-host tests on one machine. Gloo binds to the host name's address, so it gets only loopback."""

import shutil
import subprocess
import sys

import pytest

UNSHARE_COMMAND = ["unshare", "--user", "--map-root-user", "--net", "--uts", "--pid", "--kill-child"]
ENABLE_LOOPBACK_SCRIPT = """
import fcntl, os, socket, struct, sys
with socket.socket() as control:  # a new namespace's loopback starts down
    fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 0x49))
socket.sethostname("localhost")
os.execvp(sys.argv[1], sys.argv[1:])
"""


def wrap_in_loopback_namespace(*command):
    """Return `command` in a new network namespace, with a timeout that kills all of its processes."""
    probe = [*UNSHARE_COMMAND, "true"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs Linux network namespaces")
    wrapper = [
        "timeout",
        "--signal=KILL",
        "200",
        *UNSHARE_COMMAND,
        sys.executable,
        "-c",
        ENABLE_LOOPBACK_SCRIPT,
    ]
    return [*wrapper, *map(str, command)]
