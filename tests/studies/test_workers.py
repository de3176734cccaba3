"""Sweeps and tunings on other processes. Every address here is 127.0.0.1."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import psutil
import pytest
from helpers import SMALL, command, settings

import fedjax_rec as fr
from fedjax_rec.studies.workers import dispatch, pools

KEYS = SMALL | {"rounds": 2}
GRID = {"client.lr": [1, 3], "model.dim": [2, 4]}


def as_in_a_notebook():
    """A class that no worker can import."""

    class Halved(fr.methods.FedMF):
        presets = {"tuned": fr.methods.FedMF.presets["tuned"] | {"client.epochs": 1}}

        def server_update(self, shared, state, aggregate):
            return super().server_update(shared, state, {"Q": aggregate["Q"] / 2})

    return Halved


def assert_same_rows(table, expected):
    numbers = [pd.DataFrame(x).drop(columns="round_s") for x in (table, expected)]
    pd.testing.assert_frame_equal(*numbers, rtol=1e-4)


def workers_of(process):
    return [x for x in process.children() if "popen_loky" in " ".join(x.cmdline())]


@pytest.fixture(scope="module")
def swept(tiny):
    method = as_in_a_notebook()

    def sweep(**arguments):
        return fr.sweep(method, tiny, KEYS, grid=GRID, seeds=2, **arguments)

    return sweep, sweep()


def test_any_executor_gives_the_same_rows_and_is_sent_the_data_once(swept):
    sweep, expected = swept
    tasks, rows = [], []

    class Counting(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            tasks.append(arguments[-1] is not None)
            return super().submit(function, *arguments)

    with Counting(1) as executor:
        assert_same_rows(sweep(executor=executor, callback=rows.append), expected)
    assert sum(tasks) == 1 and len(rows) == 8 * 2 and rows[0]["name"] == "client.lr=1.0, model.dim=2"


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_processes_give_the_same_rows_though_one_is_killed(swept, workers, tmp_path, caplog):
    sweep, expected = swept
    killed = []

    def kill(row):
        if not killed:
            killed.append(workers_of(psutil.Process())[0])
            killed[0].kill()

    assert_same_rows(sweep(workers=workers, callback=kill, out=tmp_path), expected)
    assert_same_rows(fr.load_sweep(tmp_path), expected)
    assert caplog.text.count("It runs again") == 1 and not workers_of(psutil.Process())


@pytest.mark.slow
def test_a_run_that_always_kills_its_worker_is_left_out(tiny, caplog):
    driver = os.getpid()

    class Fatal(fr.methods.FedMF):
        def parameters(self):
            if os.getpid() != driver:
                os._exit(1)
            return super().parameters()

    table = fr.sweep(data=tiny, config=KEYS, settings={"a": {"method": Fatal}, "b": {"method": "fedmf"}}, workers=1)
    assert list(table["name"]) == ["b"] and "the run 'a' with seed 0. It is left out" in caplog.text


@pytest.mark.slow
def test_a_killed_driver_leaves_no_worker_and_its_sweep_resumes(tmp_path):
    keys = KEYS | {"method": "fedmf", "data.clients": 20, "data.items": 30, "rounds": 200, "eval.every": 1}
    words = ["sweep", *settings(keys), "--seeds", "6", "--out", str(tmp_path), "--workers", "2"]
    driver = psutil.Popen([sys.executable, "-m", "fedjax_rec", *words], stdout=subprocess.DEVNULL)
    while not list(tmp_path.glob("runs/*/summary.json")):
        assert driver.poll() is None
        time.sleep(0.02)
    children = driver.children(recursive=True)
    assert len(workers_of(driver)) == 2 and not [
        x for process in (driver, *children) for x in process.net_connections()
    ]
    driver.send_signal(signal.SIGKILL)
    assert all(x.status() == psutil.STATUS_ZOMBIE for x in psutil.wait_procs(children, 10)[1])
    assert command(*words, "--resume").returncode == 0 and list(fr.load_sweep(tmp_path)["seed"]) == list(range(6))


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_rows_and_tunes(swept, tiny):
    from distributed import LocalCluster

    sweep, expected = swept
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, scheduler_kwargs={"dashboard": False}, **loopback) as cluster:
        assert_same_rows(sweep(scheduler=cluster.scheduler_address), expected)
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        assert {x.laddr.ip for process in processes for x in process.net_connections()} == {"127.0.0.1"}
        tuning = fr.tune("fedmf", tiny, KEYS, trials=3, seeds=1, scheduler=cluster.scheduler_address)
    assert list(tuning.trials["status"]) == ["ok"] * 3


@pytest.mark.slow
def test_a_tuning_on_workers_has_the_trials_of_one_without(tiny, tmp_path):
    arguments = {"space": {"client.lr": (0.3, 10, "log")}, "trials": 4, "seeds": 2}
    rows = []
    here = fr.tune("fedmf", tiny, KEYS, **arguments)
    there = fr.tune("fedmf", tiny, KEYS, **arguments, workers=2, out=tmp_path, callback=rows.append)
    pd.testing.assert_frame_equal(there.trials, here.trials, rtol=1e-4)
    assert_same_rows(there.results, here.results)
    assert {row["name"] for row in rows} == {"fedmf", *(f"trial {x}" for x in range(4))}
    assert len(pd.read_csv(Path(tmp_path, "trials.csv"))) == 4


def test_a_worker_with_other_code_is_named(tiny, monkeypatch):
    monkeypatch.setattr(dispatch, "signature", lambda: "fedjax-rec 9.9")
    with ThreadPoolExecutor(1) as executor, pytest.raises(fr.InputError, match=r"but this process has fedjax-rec 9\.9"):
        fr.sweep("fedmf", tiny, KEYS, executor=executor)


def test_a_scheduler_that_cannot_be_reached_is_named(tiny, monkeypatch):
    monkeypatch.setattr(pools, "_CONNECT_S", 0.3)
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(fr.InputError, match=f"Cannot reach a Dask scheduler at {address}"):
            fr.sweep("fedmf", tiny, KEYS, scheduler=address)


def test_more_workers_than_fit_are_refused_with_the_number_that_does(tiny):
    memory = psutil.Process().memory_info().rss / 1e9 + 3
    with pytest.raises(fr.InputError, match=r"64 workers need about .* Set workers to 3,"):
        fr.sweep("fedmf", tiny, KEYS | {"memory.gb": memory}, workers=64)
