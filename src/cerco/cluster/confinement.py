"""A job's sandbox: its own policy, shut out of Ray and of every other job."""

import os
from collections.abc import Callable, Collection
from typing import NamedTuple

from cerco import Policy, PolicyError, Sandbox
from cerco.api import hosting
from cerco.api.hosting import Control, Options
from cerco.cluster import scratch
from cerco.cluster.ports import closed_to_jobs
from cerco.cluster.wire import Job
from cerco.core.host.disk import Disk
from cerco.core.host.folders import PROJECT_FILE, Host
from cerco.core.host.paths import is_within
from cerco.core.host.text import printable
from cerco.core.policy.addresses import Endpoint
from cerco.core.policy.disposable import IMAGE
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.model import source_of
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.settings import Settings, Source

# Under landlock a job could read the others' command lines, and on some machines chmod Ray's files.
BACKEND = "bubblewrap"
_SECRET_FILES = ("RAY_AUTH_TOKEN_PATH", "RAY_TLS_SERVER_KEY")
_OBJECT_STORE = "/dev/shm"
# How their paths start. A disk, memory or another job's terminal would lead past the file rules.
_SAFE_DEVICES = (
    *("/dev/dri/renderD", "/dev/accel/", "/dev/nvidia", "/dev/kfd", "/dev/dxg"),
    *("/dev/kvm", "/dev/fuse", "/dev/net/tun"),
)


class Ray(NamedTuple):
    """Where the Ray that runs this worker is."""

    folders: Collection[str]
    endpoints: Callable[[], Collection[Endpoint]]  # the fixed ones, of the head and each node
    bundles: str = ""  # the folder in which this node keeps them


def host_without_ray() -> Host:
    """Leaves Ray's variables out, so that neither `env.pass` nor a credential can bring one."""
    return Host.current({k: v for k, v in os.environ.items() if not k.upper().startswith("RAY_")})


def open_sandbox(
    job: Job,
    workspace: str,
    hidden: Collection[str],
    ray: Ray,
    host: Host,
    image: str | None = None,
) -> tuple[Sandbox, Control]:
    """Raises PolicyError if the job asks for what no job may have."""
    secrets = filter(None, map(os.environ.get, _SECRET_FILES))
    homes = [f"{each.home}/.ray" for each in host.all_folders]
    places = (scratch.root(), "/tmp/ray", *ray.folders, *secrets, *homes, *hidden)
    closed = sorted(set(map(os.path.realpath, places)))
    policy = source_of(Policy(**job.policy))._replace(label="the job's policy")
    own = Source("what the cluster keeps from jobs", Settings(deny=closed))
    ports: set[int] = set()
    may_connect = policy.settings.opens_network or policy.settings.extends
    if may_connect or os.path.lexists(f"{host.config_folder}/{PROJECT_FILE}"):
        perimeter = load_perimeter(workspace, policy, own, host, Disk())
        _check(perimeter, closed)
        if ports := _ports(perimeter):
            rules = closed_to_jobs(ports, ray.endpoints())
            own = own._replace(settings=own.settings._replace(deny_hosts=rules))
    options = Options(workspace, policy, own, BACKEND, job.mode, agent=f"job {job.id}")
    # An approval would not pass the checks below, and nobody sits at a node to give one.
    options = options._replace(on_request=lambda _: False, checkpoint=False)
    if asked := job.disposable:
        options = options._replace(
            disposable=True,
            empty=not (asked.repository or job.files),
            mount_at=asked.mount_at,
            image=image,
            user=asked.user,
            keeps_running=True,
        )
    box, control = hosting.start(options, host)
    try:
        # The resolved rules are judged, since links and the account's own cerco.toml shape them.
        _check(control.perimeter, closed)
        if not _ports(control.perimeter) <= ports:
            raise PolicyError("the node's own policy changed while the job started. Run it again.")
    except BaseException:
        box.close()
        raise
    return box, control


def _ports(perimeter: Perimeter) -> set[int]:
    rules = perimeter.network.allow if perimeter.network else ()
    return {port for rule in rules for port in rule.ports}


def _check(perimeter: Perimeter, closed: Collection[str]) -> None:
    for rule in perimeter.devices:
        if not rule.path.startswith(_SAFE_DEVICES):
            raise PolicyError(
                f"{printable(str(rule))} could lead to Ray's files. A job's devices may be "
                '"gpu", /dev/kvm, /dev/fuse and /dev/net/tun.'
            )
    for rule in perimeter.rules:
        if not rule.is_readable or is_within(rule.path, perimeter.workspace):
            continue
        if rule.source == IMAGE:  # the job's own, which its node has unpacked among Ray's files
            continue
        if any(is_within(rule.path, place) for place in (*closed, _OBJECT_STORE)):
            raise PolicyError(
                f"{printable(str(rule))} would open Ray's files, or another job's. Remove it."
            )
        if rule.level == "write":
            raise PolicyError(
                f"{printable(str(rule))} lies outside the job's workspace, so it would outlast the "
                "job, and jobs could reach each other through it. Remove it."
            )
    if perimeter.network and perimeter.network.publish:
        raise PolicyError('"network.publish" would open the job to others. Remove it.')
    if perimeter.display == "host":
        raise PolicyError('"ui.display" would share the node\'s desktop. Write "private".')
