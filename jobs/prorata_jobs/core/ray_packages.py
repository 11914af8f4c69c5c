"""How the packages that Ray's client uploads are named, and where a replica finds them."""

MODULES_DIRECTORY = ".py_modules"
"""In the working directory's archive. Each package of `py_modules` lies there under its name."""


def package_name(uri: str) -> str:
    return uri.removeprefix("gcs://")
