import multiprocessing
import os
import pickle
import threading
import time

import pytest

from beam_tok import InputError, RunError
from beam_tok.runners.pool import Processes, Threads
from beam_tok.runners.stages import Failure
from beam_tok.sources.records import FileError


def who(state):
    return os.getpid(), threading.get_ident()


def variable(state, name):
    return os.environ[name]


def die(state):
    os._exit(7)


def test_a_task_for_each_reaches_every_thread_once():
    with Threads(4) as pool:
        for _ in range(200):
            pool.submit(who)
            each = pool.submit_to_each(who)
            pool.wait_for_all(each)
            assert len({future.result() for future in each}) == 4


def test_helpers_take_each_offer_once_and_only_while_they_have_room():
    with Threads(3) as pool:
        for _ in range(20):
            assert not pool.helpers.offer(lambda: "too early")
            helping = [pool.submit(lambda state: list(pool.helpers.join())) for _ in range(2)]
            for number in range(30):
                while not pool.helpers.offer(lambda number=number: number):
                    time.sleep(0)
            pool.helpers.dismiss(2)
            assert sorted(number for future in helping for number in future.result(60)) == list(range(30))


def test_a_busy_worker_holds_up_no_other_task():
    released = threading.Event()
    with Threads(2) as pool:
        slow = pool.submit(lambda state: released.wait(60))
        pool.wait_for_all([pool.submit(who) for _ in range(20)])
        assert not slow.done()
        released.set()


def test_only_the_processes_that_began_get_tasks_and_a_death_is_an_error(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)  # as in a worker of Celery
    with Processes(3) as pool:
        monkeypatch.setenv("SET_WHILE_PLANNING", "yes")
        pool.begin(2, dict)
        working = {future.result(60) for future in pool.submit_to_each(who)}
        assert len(working) == 2
        assert {future.result(60) for future in [pool.submit(who) for _ in range(100)]} <= working
        assert pool.submit(variable, "SET_WHILE_PLANNING").result(60) == "yes"
        with pytest.raises(RunError, match="ended with status 7"):
            pool.wait_for_all([pool.submit(die)])
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("raised", "kind", "message"),
    [
        (FileError("a is cut off.", "a"), FileError, "a is cut off."),
        (InputError("One line.", "Another\nline."), InputError, "One line.\nAnother\\nline."),
        (MemoryError(), RunError, "A worker ran out of memory."),
        (SystemExit(3), RunError, "SystemExit: 3"),
    ],
)
def test_an_error_reaches_the_launcher_as_one_of_ours(raised, kind, message):
    error = pickle.loads(pickle.dumps(Failure.of(raised, []))).error()
    assert (type(error), message in str(error), vars(error)) == (kind, True, vars(raised))
