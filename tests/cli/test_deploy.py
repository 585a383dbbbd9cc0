"""The command lines in deploy/, which has not been run in a container."""

from pathlib import Path

import pytest
import typer
import yaml

from manylora.cli import make_app

DEPLOY = Path(__file__).parents[2] / "deploy"


def command_line(name):
    manifest = next(yaml.safe_load_all((DEPLOY / name).read_text()))
    if manifest.get("kind") == "Deployment":
        return manifest["spec"]["template"]["spec"]["containers"][0]["args"][1:]
    if manifest.get("kind") == "RayService":
        manifest = yaml.safe_load(manifest["spec"]["serveConfigV2"])
    return manifest["applications"][0]["args"]["serve"]


@pytest.mark.parametrize(
    "name", ["ray.yaml", "kubernetes/deployment.yaml", "kubernetes/rayservice.yaml"]
)
def test_a_manifest_has_valid_flags_and_insists_on_its_gpu(name):
    serve = typer.main.get_command(make_app()).commands["serve"]
    context = serve.make_context("serve", [str(word) for word in command_line(name)])
    assert context.params["device"] == "cuda"
