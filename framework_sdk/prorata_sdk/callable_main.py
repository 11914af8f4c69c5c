"""Runs a pickled callable in its sandbox: `python callable_main.py CALL_FILE RESULT_FILE LIMIT`.

This file is shipped with each task. It imports nothing of prorata's, so that it starts quickly.
The result file holds a pickled pair: whether the call returned, and its value or traceback.
"""

import os
import pickle
import sys
import types


def run(call: bytes, limit_bytes: int) -> tuple[bytes, int]:
    """The result file's contents, and the exit code."""
    try:
        return _returned(pickle.loads(call)(), limit_bytes), 0
    except Exception:
        import traceback

        text = traceback.format_exc()
        sys.stderr.write(text)
        return pickle.dumps((False, text[-limit_bytes // 8 :])), 1


def _returned(value: object, limit_bytes: int) -> bytes:
    if isinstance(value, types.CoroutineType):
        import asyncio

        value = asyncio.run(value)
    if value is None or type(value) in (bool, int, float, str, bytes):
        result = pickle.dumps((True, value))
    else:
        import cloudpickle

        result = cloudpickle.dumps((True, value))
    if len(result) > limit_bytes:
        raise ValueError(
            f"the result takes {len(result):,} bytes and may take {limit_bytes:,}; "
            "write it to a volume instead"
        )
    return result


def _main(call_file: str, result_file: str, limit_bytes: str) -> int:
    result_file = os.path.abspath(result_file)  # the callable may change directory
    with open(call_file, "rb") as call:
        result, code = run(call.read(), int(limit_bytes))
    with open(result_file, "wb") as file:
        file.write(result)
    return code


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
