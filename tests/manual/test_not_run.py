"""What can be checked of the commands that cannot be run."""

import importlib
import shlex
from pathlib import Path

from ruamel.yaml import YAML

from tests.manual.pages import PAGES, ROOT, commands_in


def words_of(start):
    commands = [command for page in PAGES for command in commands_in(page.name)]
    return [shlex.split(command.text) for command in commands if start in command]


def test_ci_runs_the_tests_that_the_readme_names():
    for words in words_of("make test"):
        assert " ".join(words) in (ROOT / ".ci/run").read_text().splitlines()


def test_kubectl_names_what_the_manifest_makes():
    apply, execute = words_of("kubectl ")
    documents = YAML(typ="safe").load_all(ROOT / apply[apply.index("-f") + 1])
    [cluster] = [document for document in documents if document["kind"] == "RayCluster"]
    assert f"service/{cluster['metadata']['name']}-head-svc" in execute
    containers = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
    assert execute[execute.index("-c") + 1] in [container["name"] for container in containers]


def test_rays_launcher_takes_the_variable_and_the_arguments():
    """tests/cluster checks the file, and tests/hosts runs the commands in it."""
    [[variable, _, _, *arguments]] = words_of("ray up ")
    parsed = importlib.import_module("ray.scripts.scripts").up.make_context("up", arguments)
    assert (ROOT / parsed.params["cluster_config_file"]).is_file()
    launcher = importlib.import_module("ray.autoscaler._private.commands")
    assert variable.partition("=")[0] in Path(launcher.__file__).read_text()
