"""Runs a pickled callable in its sandbox: `python callable_main.py CALL_FILE RESULT_FILE LIMIT`.

This file is shipped with each task. It imports nothing of prorata's, so that it starts quickly.
The result file holds a pickled pair: whether the call returned, and its value or traceback.
"""

import os
import pickle
import sys


def _call(call_file: str, limit_bytes: int) -> bytes:
    with open(call_file, "rb") as file:
        value = pickle.load(file)()
    if hasattr(value, "__await__"):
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


def main(call_file: str, result_file: str, limit_bytes: int) -> int:
    # Modules shipped in the sandbox can be imported, wherever the callable then goes.
    sys.path[0] = os.getcwd()
    result_file = os.path.abspath(result_file)
    try:
        result, code = _call(call_file, limit_bytes), 0
    except Exception:
        import traceback

        text = traceback.format_exc()
        sys.stderr.write(text)
        result, code = pickle.dumps((False, text[-limit_bytes // 8 :])), 1
    with open(result_file, "wb") as file:
        file.write(result)
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2], int(sys.argv[3])))
