"""One job, from its bytes to its result. This runs in a Ray worker, which takes one at a time."""

import contextlib
import functools
import itertools
import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from cerco import BackendError, CercoError, Changes, Denial, PolicyError, Sandbox, __version__
from cerco.cluster import functions, ports
from cerco.cluster import workspace as files
from cerco.cluster.bundles import on_this_node
from cerco.cluster.confinement import Ray, host_without_ray, open_sandbox
from cerco.cluster.errors import ClusterError
from cerco.cluster.inputs import is_beneath
from cerco.cluster.result import FileChange, JobFault, JobResult, packed
from cerco.cluster.scratch import Scratch
from cerco.cluster.tenants import described, served_here
from cerco.cluster.wire import BatchSettings, Job
from cerco.core.host.folders import Host
from cerco.core.host.text import native, printable
from cerco.core.policy.addresses import Endpoint, parse_endpoint, parse_host

Fetch = Callable[[str], Iterable[bytes]]  # the parts of the bundle with this name


def run_on_ray(version: str, job: bytes, settings: bytes, parts: Mapping[str, Any]) -> bytes:
    if version != __version__:
        message = f"this node has Cerco {__version__}, not {version}. Install the same on all."
        return packed(JobResult("", error=JobFault("failed", message), node=socket.gethostname()))
    ray, node = _this_node()
    decode = msgspec.msgpack.decode
    result = run_job(
        decode(job, type=Job),
        decode(settings, type=BatchSettings),
        ray,
        lambda name: map(_get, parts[name]),
    )
    return packed(replace(result, node=node))


def run_job(job: Job, settings: BatchSettings, ray: Ray, fetch: Fetch = lambda _: ()) -> JobResult:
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
            workspace = f"{scratch.path}/{os.urandom(6).hex()}"
            files.fill(workspace, job.files)
            if job.disposable:
                return _run_disposable(job, settings, ray, host, workspace, fetch)
            return _run(job, settings, ray, host, workspace, scratch)
        finally:
            scratch.empty()
    except (PolicyError, BackendError) as error:
        return JobResult(job.id, error=JobFault("refused", _lines(error)))
    except (CercoError, OSError) as error:
        return JobResult(job.id, error=JobFault("failed", _lines(error)))


def _run(
    job: Job, settings: BatchSettings, ray: Ray, host: Host, workspace: str, scratch: Scratch
) -> JobResult:
    scratch.also_remove([host.kept_folder(workspace)])
    box, control = open_sandbox(job, workspace, [*map(os.fsdecode, settings.hidden)], ray, host)
    try:
        scratch.also_remove([f"{host.state_folder}/quarantine/{box.run_id}"])
        result = _run_command(job, settings, box)
    finally:
        late = control.close()
        box.close()
    changes, is_cut = files.changes_in(workspace, job.files, settings.max_files)
    denials = tuple(_portable(each, workspace) for each in (*result.denials, *late))
    result = replace(result, warnings=tuple(control.warnings))
    return replace(result, denials=denials, changes=changes, changes_truncated=is_cut)


def _run_disposable(
    job: Job, settings: BatchSettings, ray: Ray, host: Host, workspace: str, fetch: Fetch
) -> JobResult:
    assert job.disposable is not None
    asked, hidden = job.disposable, [*map(os.fsdecode, settings.hidden)]
    with contextlib.ExitStack() as held:

        def local(name: str | None) -> str | None:
            return name and held.enter_context(on_this_node(ray.bundles, name, lambda: fetch(name)))

        workspace = local(asked.repository) or workspace
        image = local(asked.shipped_image) or asked.image
        box, control = open_sandbox(job, workspace, hidden, ray, host, image)
        held.enter_context(box)
        if asked.function is None:
            result = _run_command(job, settings, box)
        else:
            result = _run_function(job.id, asked.function, box, settings)
        denials = tuple(_portable(each, workspace) for each in result.denials)
        result = replace(result, denials=denials, warnings=tuple(control.warnings))
        try:
            return _with_patch(result, box.changes(), settings)
        except CercoError as error:  # they are too large, or the function closed its sandbox
            warnings = (*result.warnings, _lines(error))
            return replace(result, changes_truncated=True, warnings=warnings)


def _run_command(job: Job, settings: BatchSettings, box: Sandbox) -> JobResult:
    env = {native(name): native(value) for name, value in job.env.items()}
    argv = [word.encode() for word in job.command]
    started = time.monotonic()
    ran = box.run(argv, env=env, input=job.stdin or None, max_output=settings.max_output)
    return JobResult(
        job.id,
        ran.returncode,
        limit_hit=ran.limit_hit,
        stdout=ran.stdout,
        stderr=ran.stderr,
        truncated=ran.truncated,
        denials=tuple(ran.denials),
        seconds=round(time.monotonic() - started, 3),
        cpu_time=round(ran.cpu_time, 3),
        peak_memory=ran.peak_memory,
    )


def _run_function(name: str, function: bytes, box: Sandbox, settings: BatchSettings) -> JobResult:
    started = time.monotonic()
    value, failure = functions.call(function, box, settings.max_output)
    left_out = max(0, len(failure) - settings.max_output)
    return JobResult(
        name,
        1 if failure else 0,
        stderr=failure[left_out:],
        truncated=bool(left_out),
        seconds=round(time.monotonic() - started, 3),
        value=value,
    )


def _with_patch(result: JobResult, changes: Changes, settings: BatchSettings) -> JobResult:
    listed = [
        FileChange(each.path, each.status, "link" if each.kind == "link" else "file")
        for each in itertools.islice(changes, files.MOST_CHANGES)
        if is_beneath(os.fsencode(each.path))
    ]
    patch = changes.patch()
    fits = len(patch) <= settings.max_files
    is_cut = not fits or len(listed) < len(changes)
    return replace(
        result, changes=tuple(listed), patch=patch if fits else None, changes_truncated=is_cut
    )


def _portable(denial: Denial, workspace: str) -> Denial:
    """Makes a denial printable, and drops the workspace's path, which ends with the job."""
    if denial.is_from_guard:
        denial = denial._replace(suggestion=None)  # it names a quarantine that is about to go
    fields = [
        printable(field.replace(f"{workspace}/", "")) if isinstance(field, str) else field
        for field in denial
    ]
    return Denial._make(fields)


def _lines(error: Exception) -> str:
    return " ".join(map(printable, str(error).splitlines()))


def _get(part: Any) -> bytes:
    import ray

    return bytes(ray.get(part))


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

    context = ray.get_runtime_context()
    [own] = (each for each in ray.nodes() if each["NodeID"] == context.get_node_id())
    session = f"{context.get_temp_dir()}/{context.get_session_name()}"
    # A job is kept from Ray by these paths and by the look of Ray's processes, so a version that
    # changed either must run no job.
    if not os.path.isdir(session) or not ports.is_ray(os.getpid()):
        raise ClusterError(
            f"cannot find the files and processes of Ray {ray.__version__}, to keep jobs from "
            "them. Install a version that docs/cluster.md lists as tested."
        )
    sockets = [own["RayletSocketName"], own["ObjectStoreSocketName"]]
    name = f"{socket.gethostname()}/{context.get_node_id()[:8]}"
    folders = [context.get_temp_dir(), session, *sockets]
    return Ray(folders, endpoints, f"{session}/cerco-bundles"), name
