"""Principals and the audit log, as tables and JSON."""

from collections.abc import Sequence

from prorata_cli import output
from prorata_cli.times import show_time
from prorata_core.access import ONE_USER_ISOLATION
from prorata_core.endpoint import Endpoint
from prorata_core.presenters import Json
from prorata_core.wire.master_pb2 import Response
from prorata_core.wire.principals_pb2 import AuditLog, Listing, PrincipalInfo


def warn_of_ignored_users(names: Sequence[str], agents: Sequence[Response.GetAgents.Agent]) -> None:
    """`names` are those of principals that have a Unix user."""
    ignoring = sum(agent.agent_info.confinement == ONE_USER_ISOLATION for agent in agents)
    if names and ignoring:
        output.warn(
            f"the Unix user of {', '.join(names)} is ignored by {output.count(ignoring, 'agent')}; "
            "only an agent that runs as root can change user"
        )


def principal_json(info: PrincipalInfo) -> Json:
    return {
        "name": info.name,
        "roles": list(info.roles),
        "operator": info.operator,
        "lead": info.lead,
        "user": info.user or None,
    }


def account_json(account: Listing.Account) -> Json:
    return principal_json(account.principal) | {
        "from_file": account.from_file,
        "token_issued_at": account.token_issued_at,
        "removed_at": account.removed_at or None,
    }


def change_json(change: AuditLog.Change) -> Json:
    return {
        "at": change.at,
        "principal": change.principal,
        "task_id": change.task_id or None,
        "action": change.action,
        "detail": change.detail,
    }


def show_accounts(accounts: Sequence[Listing.Account]) -> None:
    rows = [
        [
            each.principal.name,
            ",".join(each.principal.roles),
            "removed" if each.HasField("removed_at") else _rank(each.principal),
            each.principal.user,
            "file" if each.from_file else "command",
            show_time(each.token_issued_at),
        ]
        for each in accounts
    ]
    columns = ["name", "roles", "rights", "user", "source", "token since"]
    output.table(columns, rows, "No principals; add one with `prorata principal add`")


def show_caller(info: PrincipalInfo, endpoint: Endpoint, other_logins: Sequence[str]) -> None:
    facts = {
        "principal": info.name,
        "rights": _rank(info),
        "roles": "all" if info.operator else ", ".join(info.roles) or "none",
        "user": info.user,
        "task": info.task_id,
        "master": endpoint.address + (", over TLS" if endpoint.ca else ""),
        "other logins": " ".join(other_logins),
    }
    output.fields({name: value for name, value in facts.items() if value})


def show_changes(changes: Sequence[AuditLog.Change]) -> None:
    rows = [
        [
            show_time(each.at),
            f"{each.principal} (task {each.task_id})" if each.task_id else each.principal,
            each.action,
            each.detail,
        ]
        for each in changes
    ]
    output.table(["time", "who", "action", "detail"], rows, "No changes")


def _rank(info: PrincipalInfo) -> str:
    return "operator" if info.operator else "lead" if info.lead else "member"
