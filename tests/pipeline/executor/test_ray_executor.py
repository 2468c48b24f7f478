"""The Ray executor cancels only the tasks that do not finish by themselves."""

import signal
import time

import pytest

from tda.pipeline.executor.base import ActorResources, Callbacks, WorkerLostError
from tests.support.stub_job import wait_until


@pytest.fixture
def executor(embedded_ray):
    from tda.pipeline.executor.ray_executor import RayExecutor

    return RayExecutor(is_cluster=False)


def start_task(executor, directory, outcomes, actor=None):
    """Start a task that runs until the file `resume` exists, and that creates `interrupted` if it is cancelled."""

    def block_until_resumed():
        try:
            (directory / "started").touch()
            while not (directory / "resume").exists():
                time.sleep(0.01)
        except KeyboardInterrupt:
            (directory / "interrupted").touch()
            raise
        return "finished"

    executor.submit_task(block_until_resumed, (), Callbacks(outcomes.append, outcomes.append), actor)
    wait_until((directory / "started").exists)


def test_closing_while_tasks_finish_does_not_abort_the_driver(executor):
    def return_argument(value):
        return value

    for index in range(100):
        outcomes = []
        for _ in range(5):
            executor.submit_task(return_argument, (index,), Callbacks(outcomes.append, outcomes.append))
        while not outcomes:
            executor.handle_results(1)
        executor.close()
        assert set(outcomes) == {index}


def test_closing_cancels_a_blocked_task(executor, tmp_path, monkeypatch):
    monkeypatch.setattr("tda.pipeline.executor.ray_executor._CANCEL_DELAY_SECONDS", 0)
    start_task(executor, tmp_path, outcomes := [])
    executor.close()
    wait_until((tmp_path / "interrupted").exists)
    executor.handle_results(0)
    assert outcomes == []


def test_task_can_be_interrupted_in_a_worker_that_ignored_sigint(executor):
    def ignore_sigint():
        return signal.signal(signal.SIGINT, signal.SIG_IGN) is signal.default_int_handler

    for _ in range(5):  # more tasks than workers
        executor.submit_task(ignore_sigint, (), Callbacks((outcomes := []).append, outcomes.append))
        wait_until(lambda outcomes=outcomes: executor.handle_results(0.1) or outcomes)
        assert outcomes == [True]


@pytest.mark.parametrize("is_blocked", [False, True])
def test_task_of_a_killed_actor_is_cancelled_only_if_it_is_blocked(executor, tmp_path, monkeypatch, is_blocked):
    class IdleActor:
        pass

    monkeypatch.setattr("tda.pipeline.executor.ray_executor._CANCEL_DELAY_SECONDS", 0 if is_blocked else 300)
    actor = executor.start_actor(IdleActor, (), ActorResources(), 1)
    start_task(executor, tmp_path, outcomes := [], actor)
    executor.kill_actor(actor)
    if not is_blocked:
        (tmp_path / "resume").touch()
    wait_until(lambda: executor.handle_results(0.1) or outcomes)
    assert isinstance(outcomes[0], WorkerLostError) if is_blocked else outcomes == ["finished"]
