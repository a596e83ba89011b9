"""A session as one sequence: what was said, each call with its result, and each decision."""

from cerco.gateway.assembly import Gateway
from cerco.gateway.layers.session import SessionRecord
from cerco.gateway.listing import ListFilter, joined
from cerco.gateway.refusal import Json

# The audit trail's own entries for these would only repeat the turns.
_MOMENTS = f"""(
    SELECT 'message' AS kind, turns.id, received AS time, agent, account,
        {joined("sender", "text")} AS words
        FROM turns JOIN sessions ON sessions.id = session WHERE session = ?1
    UNION ALL SELECT 'reply', turns.id, answered, agent, account, {joined("reply", "notice")}
        FROM turns JOIN sessions ON sessions.id = session WHERE session = ?1 AND answered
    UNION ALL SELECT 'entry', id, time, agent, account,
        {joined("action", "target", "sender", "arguments", "result", "reason")}
        FROM audit WHERE session = ?1 AND action != 'turn'
        AND NOT (action IN ('message', 'reply', 'notify', 'open') AND outcome = 'done'))"""


def timeline(
    gateway: Gateway, session: SessionRecord, wanted: ListFilter
) -> tuple[list[Json], bool]:
    """The first page holds the newest moments. Each page reads from its oldest."""
    rows, has_more = wanted.select(
        gateway.database,
        _MOMENTS,
        searched="words",
        dated="time",
        order="time DESC, kind DESC, id DESC",
        values=[session.id],
    )
    moments = []
    for row in reversed(rows):
        moment = {"kind": row["kind"], "time": row["time"]}
        if row["kind"] == "entry":
            moment["entry"] = gateway.audit.get(row["id"])
        else:
            moment["turn"] = gateway.inbox.get(row["id"]).describe()
            moment["files"] = gateway.pipeline.files.offered_in(session.id, row["id"])
        moments.append(moment)
    return moments, has_more
