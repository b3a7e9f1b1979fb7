"""A client of the cluster that a ceph.conf describes.

    ceph_client.py CONF add OSDS     makes room in the cluster for that many OSDs
    ceph_client.py CONF copy FROM TO stores a file in a new pool, and reads it back
"""

import json
import sys
from pathlib import Path

import rados

conf, action, *arguments = sys.argv[1:]
with rados.Rados(conffile=conf) as cluster:
    if action == "add":
        for _ in range(int(arguments[0])):
            status, _, error = cluster.mon_command(json.dumps({"prefix": "osd create"}), b"")
            assert status == 0, error
    else:
        source, copy = map(Path, arguments)
        cluster.create_pool("pool")
        with cluster.open_ioctx("pool") as pool:
            pool.write_full("object", source.read_bytes())
            copy.write_bytes(pool.read("object", source.stat().st_size))
