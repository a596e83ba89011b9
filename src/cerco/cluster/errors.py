"""What stops a whole run. One job's trouble is in its result instead."""

from cerco import CercoError


class ClusterError(CercoError):
    """Ray could not be started or reached, or the output folder cannot be used."""
