"""Running the scripts in the trainers' own environment."""

import json
import os
import subprocess
import sys
from pathlib import Path

PYTHON = Path(os.environ.get("TRAINER_PYTHON", sys.executable))
SCRIPTS = Path(__file__).with_name("scripts")
ON_THIS_MACHINE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
    "NO_GCE_CHECK": "true",
    "OMP_NUM_THREADS": "1",
    "PET_LOCAL_ADDR": "127.0.0.1",  # torchrun's --local-addr
}


def output_of(script, *arguments):
    command = [PYTHON, SCRIPTS / script, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | ON_THIS_MACHINE, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def result_of(script, *arguments):
    """The JSON that it prints last."""
    return json.loads(output_of(script, *arguments).splitlines()[-1])
