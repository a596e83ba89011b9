"""What Prometheus can read. No label holds a sender, a session or anything that a caller chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.025, 0.1, 0.5, 2, 10, 30, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Audited requests", "action", "agent", "outcome")
        self.refusals = self._counter("refusals", "Refused requests", "layer", "code")
        self.writes = self._counter("writes", "Outward writes", "agent", "tool", "outcome")
        self.tokens = self._counter("model_tokens", "Tokens used", "agent", "account", "kind")
        self.cost = self._counter("model_cost", "Cost of those tokens", "agent", "account")
        self.model_failures = self._counter("model_failures", "Failed requests", "model", "code")
        self.reloads = self._counter("reloads", "Reloads of the configuration", "outcome")
        self.seconds = Histogram(
            "cerco_request_seconds",
            "How long audited requests took",
            ["action"],
            registry=self.registry,
            buckets=_SECONDS,
        )
        self.healthy = self._gauge("healthy", "1 if /healthz succeeds")
        self.audit_intact = self._gauge("audit_intact", "0 if the audit trail was tampered with")
        self.sandboxes = self._gauge("sandboxes", "Warm sandboxes")
        self.sessions = self._gauge("sessions", "Open sessions")
        self.turns = self._gauge("turns_waiting", "Messages that have no answer yet")
        self.approvals = self._gauge("approvals_waiting", "Requests that wait for a decision")
        self.outbox = self._gauge("outbox", "Stored posts to chats", "state")

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"cerco_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"cerco_{name}", meaning, labels, registry=self.registry)
