"""hivemind's libp2p daemon is packed with UPX, and spends half a second unpacking itself whenever it starts."""

import shutil
import subprocess
from importlib.resources import files
from pathlib import Path

from filelock import FileLock

from tepals.net import libp2p  # noqa: F401  (imports hivemind tidily)


def use_unpacked_daemon():
    """It is the same program. Without upx, or where it is not packed, the tests only take longer."""
    from hivemind.p2p import p2p_daemon

    packed = Path(str(files("hivemind.hivemind_cli") / p2p_daemon.P2PD_FILENAME))
    unpacked = packed.with_name("p2pd-unpacked")
    if shutil.which("upx") and packed != unpacked:
        with FileLock(unpacked.with_suffix(".lock")):
            if unpacked.exists() or subprocess.run(["upx", "-qqd", "-o", unpacked, packed]).returncode == 0:
                p2p_daemon.P2PD_FILENAME = unpacked.name
