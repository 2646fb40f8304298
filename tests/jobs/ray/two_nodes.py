"""A two-node Ray cluster on loopback. Prints its address, and runs until stdin closes.

Arguments: each node's working folder.
"""

import os
import sys

from flux2_te.jobs.ray.cluster import NO_TPUS, kept_private

with kept_private(os.environ["RAY_AUTH_TOKEN"]):
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for folder in sys.argv[1:]:
        os.chdir(folder)
        cluster.add_node(num_cpus=1, resources=dict(NO_TPUS), include_dashboard=False)
    print("address", cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
