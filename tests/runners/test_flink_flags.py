import json
import os
import socket
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from apache_beam.options.pipeline_options import PipelineOptions

from beam_tok.errors import ConfigError
from beam_tok.runners.flink import FLINK, flink_flags
from beam_tok.runners.job_server import workers_share_our_disk

# Any program will do for Java: it is looked for, never run.
JAVA = f"--job_server_java_launcher={sys.executable}"
STAGED = {"--execution_mode_for_batch=BATCH_FORCED", "--load_balance_bundles"}


class Master(HTTPServer):
    """The three pages of Flink's REST API that describe a cluster."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Page)
        self.flag = f"--flink_master=127.0.0.1:{self.server_port}"
        self.describe()

    def describe(self, version="1.20.5", slots=(4, 4), network_mb=512, restarts="exponential-delay", attempts=None):
        task_managers = [{"slotsNumber": count, "totalResource": {"networkMemory": network_mb}} for count in slots]
        settings = {"taskmanager.numberOfTaskSlots": "3", "restart-strategy.type": restarts}
        settings["restart-strategy.fixed-delay.attempts"] = attempts
        self.pages = {
            "/overview": {"flink-version": version, "slots-total": sum(slots)},
            "/taskmanagers": {"taskmanagers": task_managers},
            "/jobmanager/config": [{"key": key, "value": value} for key, value in settings.items() if value],
        }

    def flags(self, *given, workers=None):
        return set(flink_flags(PipelineOptions([self.flag, JAVA, "--environment_type=EXTERNAL", *given]), workers))


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        page = self.server.pages.get(self.path)
        self.wfile.write(b"<html>" if page is None else json.dumps(page).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def master():
    with Master() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def empty_path(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def test_every_slot_is_used_and_has_its_own_worker(master, caplog):
    assert master.flags() >= {"--flink_version=1.20", "--parallelism=8", "--sdk_worker_parallelism=4", *STAGED}
    assert not caplog.records


def test_workers_sets_the_parallelism(master):
    assert master.flags(workers=2) >= {"--parallelism=2", "--sdk_worker_parallelism=2"}


def test_the_users_flags_are_left_alone(master):
    given = [flag for flag in master.flags() if "parallelism" not in flag]
    assert master.flags(*given, "--parallelism", "3", "--sdk_worker_parallelism=1", workers=5) == set()


@pytest.mark.parametrize("flag", ["--execution_mode_for_batch=PIPELINED", "--use_data_stream_for_batch"])
def test_bundles_are_not_balanced_where_stages_wait_on_each_other(master, flag):
    assert not master.flags(flag) & STAGED


def test_bundles_are_not_balanced_on_flink_2(master):
    master.describe(version="2.1.0")
    assert "--flink_version=2.1" in master.flags()
    assert not master.flags() & STAGED


def test_little_network_memory_gives_advice_and_not_a_job_that_fails(master, caplog):
    master.describe(network_mb=128)
    assert not master.flags() & STAGED
    assert "taskmanager.memory.network.min set to 512m" in caplog.text
    assert "--load_balance_bundles" in master.flags("--execution_mode_for_batch=BATCH_FORCED")


@pytest.mark.parametrize("restarts", [None, "disable"])
def test_a_cluster_that_does_not_restart_tasks_gets_a_warning(master, caplog, restarts):
    master.describe(restarts=restarts)
    master.flags()
    assert "restart-strategy.type" in caplog.text


@pytest.mark.parametrize(
    ("slots", "attempts", "warns"),
    [((4, 4), "10", True), ((4, 4), None, True), ((4, 4), "16", False), ((4,), "3", False)],
)
def test_attempts_that_one_lost_task_manager_would_spend_get_a_warning(master, caplog, slots, attempts, warns):
    master.describe(slots=slots, restarts="fixed-delay", attempts=attempts)
    master.flags()
    assert ("one lost TaskManager" in caplog.text) == warns


def test_a_cluster_that_starts_task_managers_on_demand_needs_workers(master):
    master.describe(slots=())
    assert master.flags(workers=6) >= {"--parallelism=6", "--sdk_worker_parallelism=3"}
    with pytest.raises(ConfigError, match=r"no slots.*--workers"):
        master.flags()


def test_another_version_than_the_clusters_is_refused(master):
    with pytest.raises(ConfigError, match=r"Use --flink_version=1\.20"):
        master.flags("--flink_version=1.19")


def test_a_flink_that_beam_does_not_support_is_refused(master):
    master.describe(version="1.15.4")
    with pytest.raises(ConfigError, match=r"runs Flink 1\.15.*1\.20"):
        master.flags()


def test_a_master_that_does_not_answer_is_refused(master):
    with socket.socket() as never_listens:
        never_listens.bind(("127.0.0.1", 0))
        with pytest.raises(ConfigError, match="No Flink cluster answers"):
            master.flags(f"--flink_master=http://127.0.0.1:{never_listens.getsockname()[1]}/")


@pytest.mark.parametrize("page", [None, {}, []])
def test_a_server_that_is_not_flink_is_refused(master, page):
    master.pages["/overview"] = page
    with pytest.raises(ConfigError, match="No Flink cluster answers"):
        master.flags()


@pytest.mark.parametrize("address", ["", "localhost:port", ":8081", "ftp://localhost:8081"])
def test_a_master_that_is_not_an_address_is_refused(master, address):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        master.flags(f"--flink_master={address}")


def test_the_jar_must_exist_unless_it_is_a_url(master, tmp_path):
    jar = tmp_path / "job-server.jar"
    with pytest.raises(ConfigError, match="no such file"):
        master.flags(f"--flink_job_server_jar={jar}")
    jar.write_text("<html>Not found</html>")
    with pytest.raises(ConfigError, match="no jar"):
        master.flags(f"--flink_job_server_jar={jar}")
    zipfile.ZipFile(jar, "w").close()
    assert master.flags(f"--flink_job_server_jar={jar}")
    assert master.flags(f"--flink_job_server_jar=http://127.0.0.1:{master.server_port}/job-server.jar")


@pytest.mark.usefixtures("empty_path")
def test_java_is_needed_only_to_start_a_job_server(master):
    plain_java = "--job_server_java_launcher=java"
    with pytest.raises(ConfigError, match="Install Java"):
        master.flags(plain_java)
    assert master.flags(plain_java, "--flink_submit_uber_jar")
    assert master.flags(plain_java, "--job_endpoint=localhost:8099")


@pytest.mark.usefixtures("empty_path")
def test_beams_default_environment_needs_docker(master):
    with pytest.raises(ConfigError, match="--environment_type=EXTERNAL"):
        flink_flags(PipelineOptions([master.flag, JAVA]), None)


@pytest.mark.parametrize(("workers", "slots"), [(3, 3), (None, os.cpu_count())])
def test_an_embedded_cluster_gets_a_slot_for_each_worker(workers, slots):
    expected = [f"--parallelism={slots}", f"--sdk_worker_parallelism={slots}"]
    assert flink_flags(PipelineOptions([JAVA]), workers) == expected


def test_our_core_count_says_nothing_of_a_cluster_behind_a_job_server():
    assert flink_flags(PipelineOptions(["--job_endpoint=localhost:8099"]), None) == []


@pytest.mark.parametrize(
    ("address", "environment", "shared"),
    [
        ("[auto]", None, True),
        ("[local]", "EXTERNAL", True),
        ("[local]", "DOCKER", False),
        ("localhost:8081", None, False),
        ("localhost", "PROCESS", True),
        ("http://127.0.0.1:8081", "EXTERNAL", True),
        ("[::1]:8081", "EXTERNAL", True),
        ("flink.example:8081", "EXTERNAL", False),
        ("flink.example:8081", "LOOPBACK", True),
    ],
)
def test_workers_share_our_disk(address, environment, shared):
    options = PipelineOptions([f"--flink_master={address}"], environment_type=environment)
    assert workers_share_our_disk(FLINK, options) is shared
