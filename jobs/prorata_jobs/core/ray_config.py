"""How a job from Ray's Jobs API carries its `runtime_env` and `metadata` to its replicas."""

CONFIG_VARIABLE = "PRORATA_RAY_JOB_CONFIG"
"""It holds both, as JSON. Being in the job's environment, they are hidden from teammates."""
MODULES_DIRECTORY = ".py_modules"
"""In the working directory's archive. Each package of `py_modules` lies there under its name."""


def package_name(uri: str) -> str:
    return uri.removeprefix("gcs://")
