import random
import tempfile

from hypothesis import given
from hypothesis import strategies as st

from prorata_core.stream_log import StreamLog, cut_note

LIMIT = 800


def read_all(log, step):
    """Each kept byte, by its offset."""
    kept, offset = {}, 0
    while (part := log.read(offset, step)).data:
        offset += part.skipped
        kept |= dict(enumerate(part.data, offset))
        offset += len(part.data)
    return kept


@given(st.lists(st.integers(1, 900), max_size=12), st.integers(1, 300), st.booleans())
def test_the_start_and_the_end_are_kept_at_their_true_offsets(sizes, step, reopens):
    written = random.Random(0).randbytes(sum(sizes))
    with tempfile.TemporaryDirectory() as directory:
        log = StreamLog(f"{directory}/launch", "stdout")
        for size in sizes:
            log = StreamLog(f"{directory}/launch", "stdout") if reopens else log
            log.append(log.size, written[log.size :][:size], LIMIT)
        log = StreamLog(f"{directory}/launch", "stdout")
        kept = read_all(log, step)
        as_file = b""
        while data := log.read_as_file(len(as_file), step).data:
            as_file += data
        assert log.read_as_file(0, 0).size == len(as_file)

    assert all(written[offset] == byte for offset, byte in kept.items())
    assert (log.size, log.kept_bytes) == (len(written), len(kept))
    cut = len(written) - len(kept)
    if len(written) <= LIMIT:
        assert as_file == written
    else:
        start = LIMIT // 4
        assert LIMIT * 7 // 8 < len(kept) <= LIMIT
        note = f"\n{cut_note(cut)}\n".encode()
        assert as_file == written[:start] + note + written[start + cut :]


def test_what_was_never_stored_is_a_gap_too(tmp_path):
    log = StreamLog(str(tmp_path), "stderr")
    log.append(0, b"before", LIMIT)
    log.append(10, b"after", LIMIT)
    assert log.read(0, 100) == (0, b"before", 15)
    assert log.read(6, 100) == (4, b"after", 15)
    assert StreamLog(str(tmp_path), "stdout").size == 0
