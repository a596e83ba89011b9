"""One job, from its bytes to its result. This runs in a Ray worker, which takes one at a time."""

import functools
import os
import socket
import time

import msgspec
from msgspec.structs import replace

from cerco.activity.denials import Denial
from cerco.cluster import workspace as files
from cerco.cluster.confinement import Ray, host_without_ray, open_sandbox
from cerco.cluster.errors import ClusterError
from cerco.cluster.result import JobFault, JobResult, packed
from cerco.cluster.scratch import Scratch
from cerco.cluster.tenants import described, served_here
from cerco.cluster.wire import Job, Terms
from cerco.errors import BackendError, CercoError, PolicyError
from cerco.host.folders import Host
from cerco.host.text import native, printable
from cerco.policy.addresses import Endpoint, parse_endpoint, parse_host
from cerco.sandbox.call import RunOptions
from cerco.sandbox.execution import Execution
from cerco.version import __version__


def run_on_ray(version: str, job: bytes, terms: bytes) -> bytes:
    if version != __version__:
        message = f"this node has Cerco {__version__}, not {version}. Install the same on all."
        return packed(JobResult("", error=JobFault("failed", message), node=socket.gethostname()))
    ray, node = _this_node()
    decode = msgspec.msgpack.decode
    result = run_job(decode(job, type=Job), decode(terms, type=Terms), ray)
    return packed(replace(result, node=node))


def run_job(job: Job, terms: Terms, ray: Ray) -> JobResult:
    host = host_without_ray()
    try:
        if (served := served_here(host)) != job.tenant:
            message = (
                f"the job is for {described(job.tenant)}, but its node serves "
                f"{described(served)}. Restart that node, so that its label says so."
            )
            return JobResult(job.id, error=JobFault("wrong_tenant", message))
        scratch = _scratch()
        try:
            return _run(job, terms, ray, host, scratch)
        finally:
            scratch.empty()
    except (PolicyError, BackendError) as error:
        return JobResult(job.id, error=JobFault("refused", _lines(error)))
    except (CercoError, OSError) as error:
        return JobResult(job.id, error=JobFault("failed", _lines(error)))


def _run(job: Job, terms: Terms, ray: Ray, host: Host, scratch: Scratch) -> JobResult:
    workspace = f"{scratch.path}/{os.urandom(6).hex()}"
    scratch.also_remove([host.kept_folder(workspace)])
    files.fill(workspace, job.files)
    session = open_sandbox(job, workspace, [*map(os.fsdecode, terms.hidden)], ray, host)
    try:
        scratch.also_remove([f"{host.state_folder}/quarantine/{session.run_id}"])
        env = {native(name): native(value) for name, value in job.env.items()}
        options = RunOptions(env=env, input=job.stdin or None, max_output=terms.max_output)
        started = time.monotonic()
        ran = Execution(session, [word.encode() for word in job.command], False, options).finish()
        seconds = time.monotonic() - started
    finally:
        late = session.close()
    changes, is_cut = files.changes_in(workspace, job.files, terms.max_files)
    return JobResult(
        job.id,
        ran.returncode,
        limit_hit=ran.limit_hit,
        stdout=ran.stdout,
        stderr=ran.stderr,
        truncated=ran.truncated,
        denials=tuple(_portable(each, workspace) for each in (*ran.denials, *late)),
        changes=changes,
        changes_truncated=is_cut,
        warnings=tuple(session.warnings),
        seconds=round(seconds, 3),
        cpu_time=round(ran.cpu_time, 3),
        peak_memory=ran.peak_memory,
    )


def _portable(denial: Denial, workspace: str) -> Denial:
    """As UTF-8, and without the workspace's path, which means nothing once the job is over."""
    if denial.is_from_guard:
        denial = denial._replace(suggestion=None)  # it names a quarantine that is about to go
    fields = [
        printable(field.replace(f"{workspace}/", "")) if isinstance(field, str) else field
        for field in denial
    ]
    return Denial._make(fields)


def _lines(error: Exception) -> str:
    return " ".join(map(printable, str(error).splitlines()))


@functools.cache
def _scratch() -> Scratch:
    return Scratch()


@functools.cache
def _this_node() -> tuple[Ray, str]:
    import ray

    def endpoints() -> list[Endpoint]:
        found = [parse_endpoint(str(ray.get_runtime_context().gcs_address), 0)]
        for node in (each for each in ray.nodes() if each["Alive"]):
            host = parse_host(node["NodeManagerAddress"])
            found += [Endpoint(host, port) for key, port in node.items() if key.endswith("Port")]
        return found

    node = ray._private.worker._global_node
    if node is None:
        raise ClusterError("this is not a Ray worker.")
    folders = [node.get_temp_dir_path(), node.get_session_dir_path()]
    sockets = [node.raylet_socket_name, node.plasma_store_socket_name]
    name = f"{socket.gethostname()}/{ray.get_runtime_context().get_node_id()[:8]}"
    return Ray([*folders, *sockets], endpoints), name
