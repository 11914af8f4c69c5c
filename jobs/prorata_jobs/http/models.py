"""The body of a submission, as Ray's `JobSubmitRequest` and `RuntimeEnv` define it."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, quoted
from prorata_jobs.core.ray_packages import is_remote, package_name

_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_VariableName = Annotated[str, Field(pattern=r"^[^\x00=]+$")]

_INSTEAD = {
    "uv": "list the packages under pip",
    **dict.fromkeys(("conda", "container", "image_uri"), "name an image with prorata.image"),
    "py_executable": "name that Python in the entrypoint",
}
_SUPPORTED = "use working_dir, py_modules, env_vars, pip, worker_process_setup_hook or config"


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Pip(_Model):
    packages: list[str]
    pip_check: bool = False
    pip_version: _Text | None = None
    pip_install_options: list[_Text] | None = None


def _as_pip(given: object) -> object:
    return {"packages": given} if isinstance(given, list) else given


class Config(_Model):
    setup_timeout_seconds: int | None = None
    eager_install: bool | None = None
    log_files: list[str] | None = None


class RuntimeEnv(_Model):
    working_dir: _Text | None = None
    py_modules: list[_Text] | None = None
    env_vars: dict[_VariableName, _Text] | None = None
    pip: Annotated[Pip | None, BeforeValidator(_as_pip)] = None
    worker_process_setup_hook: str | None = None
    config: Config | None = None
    # The client has applied the first, and adds the second beside `pip`.
    excludes: list[str] | None = None
    ray_commit: Any = Field(default=None, alias="_ray_commit", exclude=True)

    def package_names(self) -> tuple[str | None, list[str]]:
        """Those of the working directory and of the modules, where they were uploaded."""
        modules = filter(None, map(_uploaded, dict.fromkeys(self.py_modules or ())))
        return _uploaded(self.working_dir), list(modules)


class Submission(_Model):
    entrypoint: str
    submission_id: str | None = None
    job_id: str | None = None
    """The older name of `submission_id`."""
    runtime_env: RuntimeEnv | None = None
    metadata: dict[str, str] | None = None
    entrypoint_num_cpus: _Amount | None = None
    entrypoint_num_gpus: _Amount | None = None
    entrypoint_memory: _Amount | None = None
    entrypoint_resources: dict[str, _Amount] | None = None
    entrypoint_label_selector: dict[str, str] | None = None


def parse_submission(body: bytes) -> Submission:
    if len(body) > limits.JOB_SPEC_BYTES:
        raise OverLimit(
            f"the submission passes {limits.JOB_SPEC_BYTES >> 10} KiB; "
            "put large input in a file under working_dir"
        )
    try:
        return Submission.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden" and len(problem["loc"]) > 1:
        fix = _INSTEAD.get(place.removeprefix("runtime_env."), _SUPPORTED)
        raise Invalid(f"{quoted(place)} is not supported here; {fix}")
    raise Invalid(f"{quoted(place) if place else 'the submission'} is wrong: {problem['msg']}")


def _uploaded(uri: str | None) -> str | None:
    if not uri or is_remote(uri):
        return None
    if (name := package_name(uri)) == uri:
        raise Invalid(
            f"{quoted(uri)} is not fetched here; name a directory to upload, or a remote archive"
        )
    return name
