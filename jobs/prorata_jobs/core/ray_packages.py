"""How the packages that Ray's client uploads are named, and where a replica finds them."""

MODULES_DIRECTORY = ".py_modules"
"""In the working directory's archive. Each package of `py_modules` lies there under its name."""

_REMOTE_PROTOCOLS = ("http", "https", "s3", "gs", "azure", "abfss", "file")


def package_name(uri: str) -> str:
    return uri.removeprefix("gcs://")


def is_remote(uri: str) -> bool:
    """Such a package is not uploaded. Each replica fetches it, with the job's own rights."""
    return uri.partition("://")[0] in _REMOTE_PROTOCOLS
