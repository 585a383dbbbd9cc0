"""A Ray cluster that stays on loopback, with `deploy/ray.yaml` running on it."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml

from tests.cluster.new_routes import python_path
from tests.support.launcher import has_ended

CONFIG = Path(__file__).parents[2] / "deploy/ray.yaml"
# `serve run` joins a Ray that is up already. One from `ray.init`, unlike one from `ray start`, does
# not report that its usage reports are off.
_DRIVER = """
import signal, sys, ray
from ray.serve.scripts import cli
ray.init(
    address="local", namespace="serve", num_cpus=4, num_gpus=0, include_dashboard=False,
    object_store_memory=100 * 2**20, _temp_dir=sys.argv[1], _node_ip_address="127.0.0.1",
    runtime_env={"worker_process_setup_hook": "loopback.confine"},
)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
cli(["run", sys.argv[2]])
"""
# Every replica opens a gRPC port on all interfaces, and Ray Serve has no setting for that.
_LOOPBACK = """
def confine():
    from ray.serve._private import replica
    add = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add(server, "127.0.0.1:0")
"""


class Cluster:
    def __init__(self, driver, port, log):
        self._driver, self._seen, self.log = psutil.Process(driver.pid), set(), log
        self.url = f"http://127.0.0.1:{port}"

    def processes(self, title=""):
        """Those that this cluster has started, and no others."""
        with suppress(psutil.NoSuchProcess):
            self._seen.update(self._driver.children(recursive=True))
        found = []
        for process in self._seen:
            with suppress(psutil.NoSuchProcess):
                if not has_ended(process) and title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def check(self):
        assert not has_ended(self._driver), self.log.read_text()


@contextmanager
def running(args, environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = yaml.safe_load(CONFIG.read_text())
    config["http_options"] |= {"host": "127.0.0.1", "port": port}
    [application] = config["applications"]
    application["args"] = args
    application["deployments"][0] |= {"num_replicas": 2, "ray_actor_options": {"num_cpus": 1}}
    application["deployments"][0] |= {"max_ongoing_requests": 24, "max_queued_requests": 24}
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # a socket's path must be short
        Path(home, "serve.yaml").write_text(yaml.safe_dump(config))
        # Without this file, Ray asks the clouds' metadata addresses even with its reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        Path(home, "loopback.py").write_text(_LOOPBACK)
        quiet = {
            "PYTHONPATH": os.pathsep.join([home, python_path(Path(home))]),
            "HOME": home,
            "TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, it then uses loopback alone
            "HF_HUB_OFFLINE": "1",
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",  # or a busy machine never gets one up
        }
        inherited = {key: each for key, each in os.environ.items() if not key.startswith("RAY_")}
        with (log := Path(home, "log")).open("w") as output:
            driver = subprocess.Popen(
                [sys.executable, "-c", _DRIVER, home, Path(home, "serve.yaml")],
                env=inherited | quiet | environment,
                stdout=output,
                stderr=output,
            )
        cluster = Cluster(driver, port, log)
        try:
            yield cluster
        finally:
            cluster.processes()
            driver.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                driver.wait(60)
            for process in cluster.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            driver.kill()
            driver.wait(60)
            print(log.read_text())  # which pytest shows after a failure
