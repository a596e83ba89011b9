"""Deciding a request, wherever the approver is, and telling everyone what became of it."""

from cerco.gateway.approvals import ApprovalRecord
from cerco.gateway.audit import Trail
from cerco.gateway.channels.announcer import Announcer
from cerco.gateway.models.exchange import proposed_again
from cerco.gateway.pipeline import Pipeline
from cerco.gateway.turns.inbox import Inbox
from cerco.gateway.turns.runner import TurnRunner


class Decisions:
    def __init__(
        self, pipeline: Pipeline, inbox: Inbox, runner: TurnRunner, announcer: Announcer
    ) -> None:
        self._pipeline, self._approvals = pipeline, pipeline.approvals
        self._inbox, self._runner, self._announcer = inbox, runner, announcer

    def decide(
        self, trail: Trail, approval_id: str, *, is_approved: bool, reason: str = ""
    ) -> ApprovalRecord:
        """If a model asked, a new turn makes the very call that was approved, and tells it."""
        pipeline, approver = self._pipeline, trail.caller
        agents = pipeline.router.approved_by(approver)
        with pipeline.database.transaction(synced=True):
            approval = self._approvals.find(approval_id, approver, agents)
            trail.agent, trail.session = approval.agent, approval.session
            trail.arguments = {approval.tool: approval.describe()["arguments"]}
            if is_approved and approval.standing == "pending":
                pipeline.pauses.check(approval.agent)
            approval = self._approvals.decide(
                approval, approver, is_approved=is_approved, reason=reason
            )
            trail.result = approval.reason and {"reason": approval.reason}
            if approval.turn is not None:
                self._follow_up(approval, approval.turn)
        trail.passed.add("tool")
        return approval

    def tell(self) -> None:
        """Catches up with the requests that are new, and with those that have been settled."""
        database = self._pipeline.database
        for approval in self._approvals.untold():
            if approval.is_settled:
                with database.transaction():
                    self._announcer.close(approval)
                    self._tell_requester(approval)
                    database.update("approvals", approval.id, told="all")
            elif approval.told == "nothing":
                with database.transaction():
                    if approval.standing == "pending":
                        self._announcer.ask(approval)
                    database.update("approvals", approval.id, told="request")

    def _follow_up(self, approval: ApprovalRecord, asked_in: int) -> None:
        origin = self._inbox.get(asked_in)
        why = f" Their reason: {approval.reason}" if approval.reason else ""
        text = f"[An approver has {approval.state} your call to {approval.tool}.{why}]"
        if approval.state == "approved":
            steps = [proposed_again(origin.steps, approval.tool, approval.arguments)]
            turn = self._inbox.follow_up(origin, approval.id, text, steps=steps)
        else:
            turn = self._inbox.follow_up(origin, approval.id, text, actions=[approval.action()])
        self._runner.start(turn)

    def _tell_requester(self, approval: ApprovalRecord) -> None:
        """Reports a request that ended undecided, and so has no turn that tells its sender."""
        session = self._pipeline.sessions.find(approval.session)
        if session and approval.turn and not self._inbox.has_follow_up(session.id, approval.id):
            action = approval.action()
            text = f"[Your call to {approval.tool} has ended as: {action['outcome']}.]"
            origin = self._inbox.get(approval.turn)
            turn = self._inbox.follow_up(origin, approval.id, text, actions=[action])
            self._runner.conclude(turn, session)
