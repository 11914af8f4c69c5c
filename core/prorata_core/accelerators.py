"""The accelerators that Ray knows, and the variables that keep a process to its own."""

from collections.abc import Sequence

VARIABLES = {
    # As Slurm does, every maker's variable is set: NVIDIA's, AMD's and Intel's.
    "gpus": ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"),
    "FURIOSA": ("FURIOSA_DEVICES",),
    "HPU": ("HABANA_VISIBLE_MODULES",),
    "MBLT": ("QBRUNTIME_VISIBLE_DEVICES",),
    "MLU": ("CN_VISIBLE_DEVICES",),
    "neuron_cores": ("NEURON_RT_VISIBLE_CORES",),
    "NPU": ("ASCEND_RT_VISIBLE_DEVICES",),
    "RBLN": ("RBLN_DEVICES",),
    "TPU": ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"),
    "TTNPU": ("TT_VISIBLE_DEVICES",),
}
"""The variables by resource name, which is Ray's own for all but `gpus`."""

NAMES = tuple(VARIABLES)
ALL_VARIABLES = frozenset(name for names in VARIABLES.values() for name in names)

_ID_PREFIXES = {"FURIOSA": "npu:"}
# The TPU runtime must be told the shape of a part of a host, by the number of chips in it.
_TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1"}


def visibility(name: str, ids: Sequence[str]) -> dict[str, str]:
    """The variables that show a process these devices of one kind, and no others."""
    listed = ",".join(_ID_PREFIXES.get(name, "") + device for device in ids)
    variables = dict.fromkeys(VARIABLES[name], listed)
    if name == "TPU" and len(ids) in _TPU_BOUNDS:
        variables["TPU_CHIPS_PER_HOST_BOUNDS"] = _TPU_BOUNDS[len(ids)]
        variables["TPU_HOST_BOUNDS"] = "1,1,1"
    return variables
