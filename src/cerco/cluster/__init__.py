"""Many sandboxed jobs, on a Ray cluster or on this machine. Needs the `cluster` extra.

Ray is imported only by the processes that this package starts, never by the caller's.
"""

import platform as _platform

from cerco.cluster.client import Cluster
from cerco.cluster.errors import ClusterError
from cerco.cluster.result import FileChange, JobFault, JobResult
from cerco.extras import require_extra as _require_extra

__all__ = ["Cluster", "ClusterError", "FileChange", "JobFault", "JobResult"]

if _platform.system() == "Linux":  # elsewhere the extra would not help, and `Cluster` says so
    _require_extra("cluster", "cerco.cluster")
