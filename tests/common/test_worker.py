"""Jobs in a child process that raise, abort, hang or print."""

import os
import time

import pytest

from opcarve.common.worker import ForkedWorker, Worker, WorkerError
from opcarve.errors import InputError


def test_a_fresh_worker_answers_and_outlives_failures():
    with Worker() as worker:
        first = worker.call("os:getpid")
        assert first != os.getpid()
        with pytest.raises(WorkerError, match="ValueError: math domain") as raised:
            worker.call("math:sqrt", -1)
        assert raised.value.kind == "raised"
        assert worker.call("os:getpid") == first
        with pytest.raises(WorkerError, match="exited with 3"):
            worker.call("os:_exit", 3)
        with pytest.raises(WorkerError, match="no answer within"):
            worker.call("time:sleep", 60, timeout=0.3)
        assert worker.call("math:sqrt", 9) == 3


class Service:
    """The jobs of a forked worker."""

    def __init__(self, channel):
        self.channel = channel

    def pid(self):
        return os.getpid()

    def abort(self):
        self.channel.announce("load")
        os.write(2, b"last words\n")
        os.abort()

    def hang(self):
        self.channel.announce("run")
        time.sleep(60)

    def chatter(self):
        print("before")
        self.channel.announce("run")
        os.write(1, b"during\n")
        return self.channel.printed()

    def refuse(self):
        raise InputError("bad input")


def test_an_abort_names_its_step_and_last_words():
    with ForkedWorker(Service) as worker:
        with pytest.raises(WorkerError, match="SIGABRT: last words"):
            worker.call("abort")
        assert worker.step == "load"
        assert worker.call("pid") != os.getpid()


def test_a_hung_job_is_ended():
    with ForkedWorker(Service) as worker:
        child = worker.call("pid")
        with pytest.raises(WorkerError) as raised:
            worker.call("hang", timeout=1)
        assert (raised.value.kind, worker.step) == ("timeout", "run")
        with pytest.raises(ProcessLookupError):
            os.kill(child, 0)


@pytest.mark.parametrize(("verbose", "shown"), [(False, ""), (True, "before\nduring\n")])
def test_output_is_shown_only_when_asked_for(capfd, verbose, shown):
    with ForkedWorker(Service, verbose=verbose) as worker:
        assert worker.call("chatter") == "during\n"
    assert tuple(capfd.readouterr()) == ("", shown)


def test_bad_input_stays_bad_input():
    with ForkedWorker(Service) as worker, pytest.raises(InputError, match="bad input"):
        worker.call("refuse")
