"""Tokens and cost for each agent and account, and the budgets that cap them."""

import sqlite3
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.config.settings import BudgetSettings, Model
from cerco.gateway.database import Database
from cerco.gateway.listing import ListFilter
from cerco.gateway.metrics import Metrics
from cerco.gateway.refusal import Json, Refusal


class TokenCounts(NamedTuple):
    input: int  # with the cached ones
    output: int
    cached: int = 0


class Spent(NamedTuple):
    tokens: int
    cost: float
    until: datetime  # when the budget starts anew

    def exhausts(self, budget: BudgetSettings) -> bool:
        return (budget.tokens is not None and self.tokens >= budget.tokens) or (
            budget.cost is not None and self.cost >= budget.cost
        )


class ModelUsage:
    def __init__(self, database: Database, current: CurrentConfig, metrics: Metrics) -> None:
        self._database, self._current, self._metrics = database, current, metrics

    def check(self, agent: str, account: str) -> None:
        """Refuses once a budget is used up. Requests that are under way can still overshoot."""
        for name, budget in self._current.settings.budgets.items():
            if budget.agent not in (None, agent) or budget.account not in (None, account):
                continue
            used = spent(self._database, budget)
            if used.exhausts(budget):
                until = used.until.strftime("%Y-%m-%d %H:%M UTC")
                raise Refusal(
                    "external",
                    "budget_exceeded",
                    f'the budget "{name}" is used up until {until}. See [budgets] in gateway.toml.',
                    429,
                    details={"until": until},
                    retry_after=(used.until - datetime.now(UTC)).total_seconds(),
                )

    def record(self, agent: str, account: str, model: Model, tokens: TokenCounts) -> None:
        cost, day = _cost(model, tokens), datetime.now(UTC).date().isoformat()
        self._metrics.tokens.labels(agent, account, "input").inc(tokens.input)
        self._metrics.tokens.labels(agent, account, "output").inc(tokens.output)
        self._metrics.cost.labels(agent, account).inc(cost)
        self._database.eventually(
            lambda: self._database.run(
                "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, 1, ?5, ?6, ?7)"
                " ON CONFLICT (day, agent, account, model) DO UPDATE SET requests = requests + 1,"
                " input = input + ?5, output = output + ?6, cost = cost + ?7",
                *(day, agent, account, model.name, tokens.input, tokens.output, cost),
            )
        )


def spent(database: Database, budget: BudgetSettings) -> Spent:
    start = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    end = start + timedelta(days=1)
    if budget.per == "month":
        start = start.replace(day=1)
        end = (start + timedelta(days=32)).replace(day=1)
    tokens, cost = database.one(
        "SELECT total(input + output), total(cost) FROM usage WHERE day >= ?"
        " AND agent = coalesce(?, agent) AND account = coalesce(?, account)",
        *(start.date().isoformat(), budget.agent, budget.account),
    )
    return Spent(int(tokens), cost, end)


def daily_usage(database: Database, wanted: ListFilter) -> tuple[Sequence[Json], bool]:
    rows, has_more = wanted.select(
        database,
        "usage",
        searched="agent || ' ' || account || ' ' || model",
        dated="CAST(strftime('%s', day) AS REAL)",
        order="day DESC, agent, account, model",
    )
    return [dict(row) for row in rows], has_more


def monthly_usage(database: Database, month: str) -> Sequence[sqlite3.Row]:
    return database.all(
        "SELECT agent, account, sum(requests), sum(input), sum(output), total(cost) FROM usage"
        " WHERE substr(day, 1, 7) = ? GROUP BY agent, account",
        month,
    )


def _cost(model: Model, tokens: TokenCounts) -> float:
    if (price := model.price) is None:
        return 0
    cached = 0 if price.cached_input is None else min(tokens.cached, tokens.input)
    inputs = (tokens.input - cached) * price.input + cached * (price.cached_input or 0)
    return (inputs + tokens.output * price.output) / 1e6
