"""Run many jobs, each in a fresh sandbox, on this machine or on a Ray cluster."""

import argparse
import contextlib
import os
import signal
import time

from cerco.cli import REFUSED
from cerco.cli.parser import Parser
from cerco.core.host.text import printable, say
from cerco.errors import UsageError
from cerco.extras import require_extra


def configure(parser: Parser) -> None:
    add_action = parser.add_actions()

    summary = "run the jobs of a JSONL file, or those of them that are not finished"
    run = add_action("run", summary)
    run.set_defaults(action=_run)
    run.add_argument("jobs", metavar="JOBS.jsonl", help='a line is {"id": "a", "command": ["ls"]}')
    for flag, value, meaning in (
        ("--output", "DIR", "for results.jsonl and changed files; default: JOBS.out"),
        ("--address", "HOST:PORT", "a cluster's head; default: a private Ray on this machine"),
        ("--policy", "FILE", "for every job; a job's own is laid over it"),
        ("--tenant", "NAME", "whose jobs these are"),
        ("--timeout", "30s", "for jobs that set none"),
        ("--mode", "MODE", "enforce, or learn to list refused files too"),
        ("--max-output", "SIZE", "kept of each stream of a job; default: 1MiB"),
        ("--max-files", "SIZE", "returned of a job's changed files; default: 16MiB"),
        ("--node-wait", "60s", "how long a tenant's jobs wait after its last node is lost"),
    ):
        run.add_argument(flag, metavar=value, help=meaning)
    run.add_argument("--workers", metavar="N", type=int, help="of a private Ray; default: cores")
    run.add_argument("--retries", metavar="N", type=int, help="after a lost worker; default: 2")

    summary = "be a cluster's head, or with --join another of its nodes, until stopped"
    node = add_action("node", summary)
    node.set_defaults(action=_node)
    node.add_argument(
        "--listen", metavar="IP", default="127.0.0.1", help="its own address; default: loopback"
    )
    add_role = node.add_one_of()
    add_role("--port", metavar="N", type=int, help="of a head; default: 6379")
    add_role("--join", metavar="HOST:PORT", help="the head's address")
    node.add_argument("--workers", metavar="N", type=int, help="jobs at once; default: cores")


def execute(arguments: argparse.Namespace) -> int:
    require_extra("cluster", "`cerco cluster`")
    for number in (signal.SIGTERM, signal.Signals["SIGHUP"]):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        status: int = arguments.action(arguments)
    except _Stopped as stop:
        return 128 + int(stop.args[0])
    return status


class _Stopped(KeyboardInterrupt):
    """Is raised for SIGTERM and SIGHUP, so that they clear up as Ctrl-C does."""


def _stop(number: int, _: object) -> None:
    raise _Stopped(number)


def _run(arguments: argparse.Namespace) -> int:
    from cerco.cluster.batch import MAX_FILES, MAX_OUTPUT, Batch
    from cerco.cluster.client import NODE_WAIT, RETRIES, Cluster
    from cerco.cluster.jobs import is_stream
    from cerco.cluster.output import RESULTS
    from cerco.cluster.progress import BatchProgress

    def given(name: str, default: object) -> str:
        value = getattr(arguments, name)
        return default if value is None else value  # type: ignore[return-value]

    if arguments.output is None and is_stream(arguments.jobs):
        raise UsageError("jobs from a pipe need --output DIR.")
    output = given("output", f"{os.path.splitext(arguments.jobs)[0]}.out")
    cluster = Cluster(
        arguments.address,
        workers=arguments.workers,
        retries=RETRIES if arguments.retries is None else arguments.retries,
        node_wait=given("node_wait", NODE_WAIT),
    )
    batch = Batch(
        arguments.jobs,
        output=output,
        policy=arguments.policy,
        tenant=arguments.tenant,
        timeout=arguments.timeout,
        mode=given("mode", "enforce"),
        max_output=given("max_output", MAX_OUTPUT),
        max_files=given("max_files", MAX_FILES),
    )
    progress = BatchProgress(batch.total or 0)
    results = batch.results(cluster._connect, reloads=False, tick=progress.tick)
    try:
        with cluster, contextlib.closing(results):
            progress.tick()
            for result in results:
                progress.add(result)
    except KeyboardInterrupt:
        progress.clear()
        say(f"stopped after {progress.summary()}. Run the same command to go on.")
        raise
    finally:
        progress.clear()
    if batch.changed:
        say(f"{batch.changed:,} ran again, having changed; see replaced.jsonl for how they ended")
    say(f"{progress.summary()}. See {printable(os.path.join(output, RESULTS))}")
    return REFUSED if progress.not_run else int(progress.failed > 0)


def _node(arguments: argparse.Namespace) -> int:
    from cerco.cluster import addresses
    from cerco.cluster.client import check_count
    from cerco.cluster.errors import ClusterError
    from cerco.cluster.node import Node, explained
    from cerco.cluster.scratch import Scratch
    from cerco.cluster.tenants import described

    if arguments.workers is not None:
        check_count("--workers", arguments.workers, 0)
    head = None if arguments.join is None else addresses.head_address(arguments.join)
    port = 0 if head else addresses.DEFAULT_PORT if arguments.port is None else arguments.port
    address = addresses.own_address(arguments.listen, port)
    if head:
        addresses.check_reachable(head)
    joined = str(head) if head else None
    try:
        node = Node(Scratch(), address, arguments.workers, port=port, head=joined)
    except Exception as error:
        raise ClusterError(explained(error, joined)) from None
    try:
        say(f"{node.workers} workers for {described(node.tenant)}, in the cluster at {node.head}")
        while node.is_alive():
            time.sleep(0.5)
    finally:
        node.stop(gently=True)
    raise ClusterError("Ray ended on this machine, as it does when the head is lost. Start again.")
