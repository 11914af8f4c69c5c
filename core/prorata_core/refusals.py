"""Refusals as messages, for where there is no status code to carry one."""

from prorata_core.errors import ProrataError
from prorata_core.wire import common_pb2 as pb


def refusal_to_wire(error: ProrataError) -> pb.Refusal:
    return pb.Refusal(kind=type(error).__name__, message=str(error))


def refusal_from_wire(refusal: pb.Refusal) -> ProrataError:
    classes = {cls.__name__: cls for cls in ProrataError.__subclasses__()}
    return classes.get(refusal.kind, ProrataError)(refusal.message)
