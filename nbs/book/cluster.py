"""A Ray cluster whose nodes are all on this machine, and which talks to nothing else."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

# Left to itself, Ray finds its own address by way of a public one, and sends usage statistics.
LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # not an address, so a report could not be sent
}
# Even with statistics off, a head node asks the clouds' metadata addresses where it is, unless it finds this file.
CLUSTER_FILE = "cluster_name: local\nprovider:\n  type: local\n"
NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 2, "object_store_memory": 80 * 2**20}
QUICK = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,  # notice a dead node within seconds
    "enable_worker_prestart": False,
    "worker_niceness": 0,  # or actors get next to no time on a busy machine
}


def add_node(cluster: Any, **options: Any) -> Any:
    """Add a node to a `local_cluster`."""
    return cluster.add_node(**NODE | options)


@contextmanager
def local_cluster(nodes: int) -> Iterator[Any]:
    """A `ray.cluster_utils.Cluster`, with this process connected to its head. Do not import Ray before this."""
    with TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as home:  # short, for its sockets
        Path(home, "ray_bootstrap_config.yaml").write_text(CLUSTER_FILE)
        with patch.dict(os.environ, LOOPBACK_ONLY | {"HOME": home, "RAY_TMPDIR": home}):
            import ray
            from ray._private import ray_constants
            from ray.cluster_utils import Cluster

            assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it could be held to this machine."
            cluster = Cluster()
            try:
                # The dashboard's process runs even with no dashboard, and tells Ray's makers that statistics are off.
                with patch("ray._private.services.start_api_server", return_value=("", None)):
                    add_node(cluster, include_dashboard=False, no_monitor=True, _system_config=QUICK)
                for _ in range(nodes - 1):
                    add_node(cluster)
                with patch("ray._private.worker.listen_error_messages"):  # it prints a dead node's log, at any moment
                    ray.init(cluster.address, _node_ip_address="127.0.0.1", logging_level="ERROR", log_to_driver=False)
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()
