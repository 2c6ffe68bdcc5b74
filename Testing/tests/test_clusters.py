"""Dask clusters on loopback: the SLURM script's TLS, and a cluster that lacks RegSure."""

import json
import os
import signal
import socket
import ssl
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import SimpleITK as sitk

from processes import wait_until
from regsure.cli import main
from regsure.phantoms.brain import T1, compute_tissue_fractions, create_centred_grid, render_intensities

PROJECT_DIRECTORY = Path(__file__).parents[2]
# Stand-ins for the programs of a SLURM node. `regsure` waits until the test has probed the scheduler.
NODE_PROGRAMS = {
    "hostname": "echo 127.0.0.1",
    "srun": 'exec "$@"',
    "regsure": f'until [ -e probed ]; do sleep 0.1; done; exec "{sys.executable}" -m regsure "$@"',
}


@pytest.fixture
def pair_list(tmp_path):
    grid = create_centred_grid((48, 48), 4.0)
    sitk.WriteImage(grid.create_image(render_intensities(compute_tissue_fractions(grid), T1)), tmp_path / "head.nrrd")
    (tmp_path / "pairs.csv").write_text("fixed,moving\nhead.nrrd,head.nrrd\n")
    return tmp_path / "pairs.csv"


def test_slurm_script_runs_over_tls_and_refuses_a_client_without_the_key(tmp_path, pair_list):
    for name, command in NODE_PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{command}\n")
        (tmp_path / name).chmod(0o755)
    search_path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [PROJECT_DIRECTORY / "scripts" / "slurm_job.sh", "rigid", pair_list, "-o", "output"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"PATH": search_path}, start_new_session=True) as job:
        try:
            wait_until(
                lambda: any(path.read_text("utf-8").endswith("}") for path in tmp_path.glob("dask.*/scheduler.json"))
            )
            address = urlsplit(json.loads(next(tmp_path.glob("dask.*/scheduler.json")).read_text("utf-8"))["address"])
            assert (address.scheme, address.hostname) == ("tls", "127.0.0.1")
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            with (
                socket.create_connection((address.hostname, address.port)) as connection,
                pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"),
                context.wrap_socket(connection) as tls_connection,
            ):
                tls_connection.recv(1)
            (tmp_path / "probed").touch()
            wait_until(lambda: job.poll() is not None)
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
    assert job.returncode == 0
    assert (tmp_path / "output" / "pairs.csv").exists()
    assert list(tmp_path.glob("dask.*")) == []


def test_scheduler_without_regsure_gives_one_message(tmp_path, pair_list, capsys):
    scheduler_file = tmp_path / "scheduler.json"
    program = "import sys; sys.modules['regsure'] = None; from distributed.cli.dask_scheduler import main; main()"
    options = ["--host", "127.0.0.1", "--port", "0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen([sys.executable, "-c", program, *options, "--scheduler-file", scheduler_file]) as scheduler:
        try:
            wait_until(scheduler_file.exists)
            status = main(["rigid", str(pair_list), "--scheduler", str(scheduler_file), "-o", str(tmp_path / "output")])
        finally:
            scheduler.kill()
    assert status == 2
    assert "The Dask scheduler cannot import RegSure" in capsys.readouterr().err
