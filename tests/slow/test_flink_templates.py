"""Offline checks of the templates, by the tools that read such files. No container is built or started."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from beam_tok.runners.spark import TESTED_RELEASE
from tests.services.clusters import cached, pip_install, require, run_tool
from tests.services.flink import FLINK_RELEASE

ROOT = Path(__file__).resolve().parents[2]
TEMPLATES = ROOT / "templates" / "flink"
OPERATOR_RELEASE = "1.10.0"
VARIABLES = {"BEAM_TOK_DATA": "/srv/corpora", "BEAM_TOK_USER": "1000"}


@pytest.fixture(scope="module")
def compose():
    def install(scratch):
        require("micromamba", "micromamba")
        run_tool("micromamba", "create", "--yes", "--prefix", scratch / "env", "-c", "conda-forge", "docker-compose")
        return scratch / "env"

    program = next(path for path in cached("docker-compose", install).rglob("docker-compose") if path.is_file())

    def read(runner, variables=VARIABLES):
        file = ROOT / "templates" / runner / "compose.yaml"
        command = [program, "--file", file, "--profile", "*", "config", "--format", "json"]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    return read


@pytest.fixture(scope="module")
def services(compose):
    return json.loads(compose("flink").stdout)["services"]


@pytest.fixture(scope="module")
def lint_dockerfile():
    def install(scratch):
        require("npm", "Node.js")
        run_tool("npm", "install", "--ignore-scripts", "--prefix", scratch / "npm", "dockerfile-utils@0.16.3")
        return scratch / "npm"

    program = cached("dockerfile-utils", install) / "node_modules" / ".bin" / "dockerfile-utils"
    return lambda path: json.loads(subprocess.run([program, "lint", "--json", path], capture_output=True).stdout)


@pytest.fixture(scope="module")
def operator_schema():
    def fetch(scratch):
        require("mvn", "Maven (Debian: maven)")
        artifact = f"org.apache.flink:flink-kubernetes-operator-api:{OPERATOR_RELEASE}"
        run_tool("mvn", "--batch-mode", "dependency:copy", f"-Dartifact={artifact}", f"-DoutputDirectory={scratch}/jar")
        return scratch / "jar"

    with zipfile.ZipFile(next(cached(f"flink-operator-{OPERATOR_RELEASE}", fetch).glob("*.jar"))) as jar:
        definition = yaml.safe_load(jar.read("META-INF/fabric8/flinkdeployments.flink.apache.org-v1.yml"))
    (version,) = (each for each in definition["spec"]["versions"] if each["name"] == "v1beta1")
    schema = version["schema"]["openAPIV3Schema"]["properties"]["spec"]
    return refusing_unknown_fields(schema)


@pytest.fixture(scope="module")
def run_validator():
    def install(scratch):
        pip_install(scratch / "packages", "kubernetes-validate")
        return scratch / "packages"

    env = {**os.environ, "PYTHONPATH": str(cached(f"kubernetes-validate-{sys.implementation.cache_tag}", install))}

    def run(code, *arguments):
        script = f"import json, sys, jsonschema, kubernetes_validate; arguments = json.load(sys.stdin); {code}"
        command = [sys.executable, "-c", script]
        return subprocess.run(command, input=json.dumps(arguments), env=env, capture_output=True, text=True).stderr

    return run


@pytest.fixture
def manifests():
    return {each["kind"]: each for each in yaml.safe_load_all((TEMPLATES / "kubernetes.yaml").read_text())}


def refusing_unknown_fields(schema):
    """Kubernetes drops or refuses a field that the schema lacks, where JSON Schema lets it pass."""
    if not isinstance(schema, dict):
        return schema
    strict = {key: refusing_unknown_fields(value) for key, value in schema.items()}
    return {"additionalProperties": False, **strict} if "properties" in schema else strict


@pytest.mark.parametrize("runner", ["flink", "spark", "dataflow"])
def test_the_dockerfile_passes_a_linter(lint_dockerfile, tmp_path, runner):
    assert lint_dockerfile(ROOT / "templates" / runner / "Dockerfile") == []
    (tmp_path / "Dockerfile").write_text("FROM scratch\nCOPPY . .\n")
    assert lint_dockerfile(tmp_path / "Dockerfile") != []


def test_compose_puts_the_workers_beside_the_task_manager(services):
    workers = services["workers"]
    assert workers["network_mode"] == "service:taskmanager"
    assert Path(workers["build"]["context"]) == ROOT
    assert (ROOT / workers["build"]["dockerfile"]).is_file()
    assert [(volume["source"], volume["target"]) for volume in workers["volumes"]] == [("/srv/corpora",) * 2]


def test_compose_gives_spark_and_the_command_one_image_and_one_folder(compose):
    services = json.loads(compose("spark").stdout)["services"]
    assert services.keys() == {"master", "worker", "beam-tok"}
    assert {service["image"] for service in services.values()} == {"beam-tok-spark:1"}
    for service in services.values():
        assert [(volume["source"], volume["target"]) for volume in service["volumes"]] == [("/srv/corpora",) * 2]
    assert f"ARG SPARK_VERSION={TESTED_RELEASE}" in (ROOT / services["master"]["build"]["dockerfile"]).read_text()


@pytest.mark.parametrize("runner", ["flink", "spark"])
def test_compose_publishes_ports_on_loopback_only(compose, runner):
    services = json.loads(compose(runner).stdout)["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


@pytest.mark.parametrize("runner", ["flink", "spark"])
def test_compose_asks_for_the_shared_folder(compose, runner):
    done = compose(runner, {"BEAM_TOK_USER": "1000"})
    assert done.returncode != 0
    assert "Set BEAM_TOK_DATA" in done.stderr


def test_the_deployment_fits_the_operators_schema(manifests, operator_schema, run_validator):
    validate = "jsonschema.Draft4Validator(arguments[0]).validate(arguments[1])"
    spec = manifests["FlinkDeployment"]["spec"]
    assert run_validator(validate, operator_schema, spec) == ""
    spec["taskManager"]["podTemplate"]["spec"]["volume"] = []
    assert "'volume' was unexpected" in run_validator(validate, operator_schema, spec)


def test_the_volume_claim_fits_the_schema_of_kubernetes(manifests, run_validator):
    validate = "kubernetes_validate.validate(arguments[0], kubernetes_validate.utils.latest_version(), strict=True)"
    claim = manifests["PersistentVolumeClaim"]
    assert run_validator(validate, claim) == ""
    claim["spec"]["accessMode"] = []
    assert "'accessMode' was unexpected" in run_validator(validate, claim)


def test_both_templates_run_the_tested_flink_with_the_same_settings(services, manifests):
    spec = manifests["FlinkDeployment"]["spec"]
    task_manager = services["taskmanager"]
    settings = dict(line.split(": ") for line in task_manager["environment"]["FLINK_PROPERTIES"].splitlines())
    assert spec["flinkConfiguration"].items() <= settings.items()
    assert spec["image"] == task_manager["image"] == f"flink:{FLINK_RELEASE}-java17"
