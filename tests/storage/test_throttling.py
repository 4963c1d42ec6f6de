"""Waiting as long as a store asks."""

import email.utils
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import ClientError
from gcsfs.retry import HttpError
from s3fs.errors import translate_boto_error

from beam_tok.storage import Storage, remote
from beam_tok.storage.hub import HubError
from tests.services.hub_limits import Clock
from tests.storage.servers import serving


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(remote, "time", clock)
    return clock


def failing(*errors):
    pending = list(errors)

    def request():
        if pending:
            raise pending.pop()
        return "done"

    return request


def slow_down(headers):
    reply = {"Error": {"Code": "SlowDown"}, "ResponseMetadata": {"HTTPStatusCode": 503, "HTTPHeaders": headers}}
    return translate_boto_error(ClientError(reply, "GetObject"))


@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        (HubError("", 429, {"Retry-After": "200"}), 200),
        (HubError("", 503, {"retry-after": " 90 "}), 90),
        (HubError("", 429, {"RateLimit": '"api";r=7;t=250, "resolvers";r=0;t=55'}), 56),
        (HubError("", 429, {"RateLimit": '"api";r=0;t=55', "Retry-After": "80"}), 80),
        (HubError("", 503, {"RateLimit": '"api";r=499;t=250'}), 0),
        (HubError("", 429, {"Retry-After": "soon"}), 0),
        (HubError("", 429, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}), 0),
        (slow_down({"retry-after": "30"}), 30),
    ],
)
def test_the_wait_is_the_one_that_was_asked_for(clock, error, seconds):
    assert remote.retrying(failing(error)) == "done"
    assert clock.sleeps == [pytest.approx(seconds, abs=1)]


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("as_date", [False, True])
def test_a_web_server_is_waited_for(clock, caplog, status, as_date):
    def answer(request, body):
        after = email.utils.formatdate(clock.time() + 201, usegmt=True) if as_date else "200"
        return (200, {}, b"text") if clock.sleeps else (status, {"Retry-After": after}, b"")

    with serving(answer) as url:
        assert Storage().stat(f"{url}/a?X-Amz-Signature=HUSH").size == 4
    assert clock.sleeps == [pytest.approx(200, abs=2)]
    assert "Waiting 20" in caplog.text and "HUSH" not in caplog.text


@pytest.mark.parametrize(
    "error",
    [HttpError({"code": 429}), HttpError({"code": 503}), slow_down({}), HubError("", 429, {"Retry-After": "0"})],
)
def test_a_limit_that_names_no_time_is_outwaited_up_to_our_own(clock, error):
    assert remote.retrying(failing(*[error] * 12)) == "done"
    clock.sleeps.clear()
    with pytest.raises(remote.RateLimitError, match="20 minutes"):
        remote.retrying(failing(*[error] * 100))
    assert sum(clock.sleeps) == pytest.approx(remote.PATIENCE, abs=65)


def test_a_busy_web_server_is_tried_about_once_a_second(clock, caplog):
    with serving(lambda *_: (503, {}, b"") if len(clock.sleeps) < 200 else (200, {}, b"text")) as url:
        assert Storage().read(f"{url}/a") == b"text"
    assert sum(clock.sleeps) == pytest.approx(225, abs=25) and caplog.text.count("The server is busy") == 4


def test_a_web_server_that_stays_busy_is_named_as_such(clock, monkeypatch):
    monkeypatch.setattr(remote, "PATIENCE", 60)
    with serving(lambda *_: (503, {}, b"")) as url, pytest.raises(remote.RateLimitError) as caught:
        Storage().stat(f"{url}/a.warc?Signature=HUSH")
    assert re.search(r"still busy after 6\d s.*503.*a\.warc.*again", str(caught.value))
    assert "HUSH" not in str(caught.value)


def test_a_wait_past_our_limit_is_refused_at_once(clock):
    with pytest.raises(remote.RateLimitError, match="asks for 86,400 s"):
        remote.retrying(failing(HubError("", 429, {"Retry-After": "86400"})))
    assert clock.sleeps == []


def test_one_threads_pause_holds_the_others_back(clock, monkeypatch):
    asleep, wake = threading.Event(), threading.Event()
    monkeypatch.setattr(clock, "sleep", lambda seconds: (asleep.set(), wake.wait()))
    with ThreadPoolExecutor(2) as pool:
        pool.submit(remote.retrying, failing(HubError("", 429, {"Retry-After": "60"})))
        asleep.wait()
        other = pool.submit(remote.retrying, wake.is_set)
        threading.Timer(0.05, wake.set).start()
        assert other.result() is True


def test_pauses_that_overlap_do_not_add_up(clock):
    together = threading.Barrier(4)
    real_sleep = clock.sleep
    clock.sleep = lambda seconds: (threading.Event().wait(0.1), real_sleep(seconds))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (together.wait(), remote.pause(60, "test")), range(4)))
    assert sum(clock.sleeps) == pytest.approx(60, abs=1)
