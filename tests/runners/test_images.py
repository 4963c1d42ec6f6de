"""The container images that the templates name."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT

TEMPLATES = ROOT / "templates"


def test_every_image_is_pinned_to_one_release():
    text = "".join(path.read_text() for pattern in ("*/Dockerfile", "*/*.yaml") for path in TEMPLATES.glob(pattern))
    images = re.findall(r"^(?:FROM| +image:|  - name:) (\S+)", text, re.M)
    assert len(images) == 12
    for image in images:
        assert re.search(r":(\d+\.\d+\.\d+|\d{8}-rc\d\d|\$\{BEAM_VERSION\})|beam-tok-(worker|spark):\d", image), image


@pytest.mark.parametrize("runner", ["dataflow", "flink", "spark"])
def test_an_images_beam_is_one_that_the_package_allows(runner):
    dockerfile = (TEMPLATES / runner / "Dockerfile").read_text()
    (version,) = re.findall(r"^ARG BEAM_VERSION=(\d+\.\d+\.\d+)$", dockerfile, re.M)
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (beam,) = (each for each in map(Requirement, dependencies) if each.name == "apache-beam")
    assert version in beam.specifier
    assert '"apache-beam[gcp]==${BEAM_VERSION}"' in dockerfile
