"""A process's end as the core hears of it: the supervisor's word, and what the process left."""

from contextlib import suppress
from dataclasses import replace

from prorata_agent.core.events import ProcessEnded
from prorata_agent.sandboxes import reading
from prorata_agent.sandboxes.layout import Sandbox
from prorata_agent.supervisor.messages import Ended
from prorata_core.errors import ProrataError
from prorata_core.stream_log import STREAMS, StreamLog

# A task that finds its node unfit says why in this private file, and exits with this code.
_NODE_FAULT_FILE = "node-fault"
_NODE_FAULT_EXIT_CODE = 125
_NODE_FAULT_LENGTH = 1_000
_LITTLE_OUTPUT_BYTES = 4 << 10


def read_outcome(ended: Ended, sandbox: Sandbox, result_file: str) -> ProcessEnded:
    result, error, node_fault = None, ended.error, ended.node_fault
    if ended.exit_code == _NODE_FAULT_EXIT_CODE and (cause := _node_fault(sandbox)):
        error, node_fault = cause, True
    if result_file and not error:
        try:
            result = reading.read_result(sandbox.files, result_file)
        except ProrataError as refusal:
            error = str(refusal)
    return ProcessEnded(
        ended.id,
        ended.exit_code,
        ended.signalled,
        ended.fatal_peak_bytes,
        error,
        result,
        node_fault,
        ended.output_sizes,
        ended.lease_expired,
        ended.used,
        ended.handed_on,
    )


def with_little_output(ended: ProcessEnded, sandbox: Sandbox) -> ProcessEnded:
    """Fetching a line of output would cost the queue more than the launch that wrote it."""
    sizes = ended.output_sizes
    if ended.result is None and 0 < sum(sizes) <= _LITTLE_OUTPUT_BYTES:
        written = [(stream, size) for stream, size in zip(STREAMS, sizes, strict=True) if size]
        with suppress(OSError):
            data = b"".join(StreamLog(sandbox.output, s).read(0, n).data for s, n in written)
            if len(data) == sum(sizes):
                return replace(ended, result=data)
    return ended


def _node_fault(sandbox: Sandbox) -> str:
    with suppress(ProrataError):
        text = (reading.read_result(sandbox.private, _NODE_FAULT_FILE) or b"").decode(
            errors="replace"
        )
        return " ".join(text.split())[:_NODE_FAULT_LENGTH]
    return ""
