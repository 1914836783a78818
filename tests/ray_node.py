"""One node of a Ray cluster that stays on loopback: `ray_node.py FOLDER [HEAD_ADDRESS]`.

It prints the cluster's address, and runs until its standard input closes.
"""

import os
import sys

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray swaps a loopback address for the one that has a route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "TPU_DEVICE_PLUGIN_ADDR": "",
    "RAY_memory_monitor_refresh_ms": "0",
}


def main(folder, head=None):
    os.environ.update(ENVIRONMENT)
    from ray._private import accelerators, node, parameter

    # With the dashboard and statistics off, Ray still starts this server. It asks the clouds'
    # metadata services where it is, and reports that reporting is off.
    assert callable(node.Node.start_api_server)
    node.Node.start_api_server = lambda *_, **__: None
    # Detecting a TPU asks a metadata service too. The one GPU below is only declared.
    assert callable(accelerators.get_all_accelerator_resource_names)
    accelerators.get_all_accelerator_resource_names = set
    quick_to_miss_a_node = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 500,
        "health_check_failure_threshold": 3,
    }
    started = node.Node(
        parameter.RayParams(
            node_ip_address="127.0.0.1",
            gcs_address=head,
            num_cpus=1,
            num_gpus=1,
            object_store_memory=80 << 20,
            temp_dir=folder,
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
            min_worker_port=0,
            max_worker_port=0,
            dashboard_agent_listen_port=0,
            _system_config=None if head else quick_to_miss_a_node,
        ),
        head=not head,
    )
    print(started.gcs_address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
