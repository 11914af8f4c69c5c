"""When work would start if it were declared now."""

import math
from collections.abc import Sequence

from prorata_core import limits
from prorata_core.access import Principal
from prorata_core.errors import Invalid, quoted
from prorata_core.pieces import Pieces
from prorata_core.roles import check_role
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.allocator.model import WhatIf
from prorata_master.protocol.frameworks.subscriptions import read_demand
from prorata_master.protocol.state.checks import check_count
from prorata_master.protocol.state.state import State
from prorata_master.protocol.views import role_views


def explain(
    state: State,
    principal: Principal,
    messages: Sequence[Call.Explain.WhatIf],
    view: Response.Explain,
) -> Pieces[None]:
    check_count(len(messages), limits.DEMANDS_PER_FRAMEWORK, "demands")
    work: dict[str, WhatIf] = {}
    for message in messages:
        principal.check_role(check_role(message.role))
        demand = read_demand(message.demand.SerializeToString())
        if demand.id in work or not all(earlier in work for earlier in message.after):
            raise Invalid(f"demand {quoted(demand.id)} repeats an id, or is after no earlier one")
        if not demand.count or math.isnan(message.not_before):
            raise Invalid(f"demand {quoted(demand.id)} has no tasks, or a time that is no number")
        not_before = state.steady + max(message.not_before - state.now, 0)
        work[demand.id] = WhatIf(message.role, demand, tuple(message.after), not_before)
        yield
    found = state.allocator.what_if(state.steady, list(work.values()))
    yield from role_views.explanations(state, principal, found, view)
