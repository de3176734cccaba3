"""Starting on whatever machine there is."""

import json
import logging
import os
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import (
    NEXT_ITEM,
    SMALL,
    assert_close,
    command,
    every_structure,
    mostly_slow,
    parameters,
    process,
    settings,
    small,
    suited,
)
from packaging.requirements import Requirement

import fedjax_rec as fr
from fedjax_rec.config import resolve
from fedjax_rec.engine import simulator
from fedjax_rec.engine.arrays.indexing import count_up_to
from fedjax_rec.engine.machine import cache, devices, hardware, host
from fedjax_rec.runs.planning import memory
from fedjax_rec.studies import bench

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
QUICK = SMALL | {"data.clients": 60, "data.items": 150, "rounds": 7, "eval.every": 3}
needs_the_flag = pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="XLA's patience is fixed before JAX 0.8")


def test_version():
    done = command("--version")
    assert (done.returncode, done.stdout) == (0, f"fedjax-rec {fr.__version__}\n")


@pytest.mark.slow
def test_every_result_names_its_device():
    assert "on 2 CPU devices." in repr(fr.run(config=QUICK))
    table = fr.sweep(config=QUICK)
    assert table["device"].tolist() == ["cpu"] and "Run on 2 CPU devices." in table.report()


@pytest.mark.slow
def test_output_survives_an_encoding_without_greek():
    done = process("run", *settings(QUICK), PYTHONIOENCODING="cp1252")
    assert done.returncode == 0 and r"\u03b5 = 10,000" in done.stdout, done.stderr


def test_too_many_devices_is_a_mistake():
    done = process("run", "--set", "devices=4096")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "devices=4096" in done.stderr


@pytest.mark.parametrize(("card", "platforms", "warnings"), [(True, None, 1), (True, "cpu", 0), (False, None, 0)])
def test_a_fall_to_the_cpu_is_said_once(monkeypatch, caplog, card, platforms, warnings):
    monkeypatch.setattr(devices, "has_nvidia_card", lambda: card)
    before = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", platforms)
    devices.warn_of_an_idle_card.cache_clear()
    with caplog.at_level(logging.WARNING, "fedjax_rec"):
        devices.make_mesh(0), devices.make_mesh(0)
    jax.config.update("jax_platforms", before)
    assert caplog.text.count("JAX is running on the CPU") == (warnings if jax.default_backend() == "cpu" else 0)


def test_a_card_is_found_by_its_driver(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert host.has_nvidia_card()


@pytest.mark.parametrize(
    ("memberships", "files", "cores"),
    [
        ("0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("2:cpu,cpuacct:/a\n0::/", {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_are_counted_within_a_containers_quota(tmp_path, monkeypatch, memberships, files, cores):
    for name, text in (files | {"memberships": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "GROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda _: range(64), raising=False)
    assert host.usable_cores() == cores


@needs_the_flag
def test_xla_is_told_to_wait_and_the_users_flags_stand(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_prefer_vector_width=128")
    hardware.set_flags()
    flags = dict(word.split("=") for word in os.environ["XLA_FLAGS"].split())
    assert int(flags["--xla_cpu_collective_call_terminate_timeout_seconds"]) > 1e8
    assert flags["--xla_cpu_prefer_vector_width"] == "128"
    assert "xla_cpu_disable_loop_unrolling" in flags["--xla_backend_extra_options"].split(",")


# One client's round takes 70 s, and the other device waits for it.
WAITING = """
import time, jax, fedjax_rec as fr
fr.use_all_cores(2)
class Slow(fr.methods.FedMF):
    def update(self, params, client):
        size = client.positive.sum() * (client.server.round == 4)  # later than the check on padding goes
        wait = lambda size: (time.sleep(70 * (size == 6)), size)[1]
        client.measures["size"] = jax.pure_callback(wait, size, size, vmap_method="sequential")
        return super().update(params, client)
import pandas as pd
frame = pd.DataFrame([(u, i) for u, n in enumerate((5, 8)) for i in range(n)], columns=["user", "item"])
print(fr.run(Slow, frame, rounds=5).history["seconds"].iloc[-1] > 70)
"""


@needs_the_flag
@pytest.mark.slow
def test_a_long_round_is_just_long():
    environment = {name: x for name, x in os.environ.items() if name != "XLA_FLAGS"}
    done = subprocess.run([sys.executable, "-c", WAITING], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr


def test_the_lower_bounds_admit_colab():
    pins = dict(line.split("==") for line in (ROOT / ".ci" / "colab.txt").read_text().splitlines() if "==" in line)
    needs = [need for need in map(Requirement, PROJECT["dependencies"]) if need.name in pins]
    assert all(pins[need.name] in need.specifier for need in needs)
    assert {need.name for need in needs} == set(pins) - {"attrs"}  # .ci/run resolves those of our dependencies too


@pytest.mark.parametrize("extra", ["cuda", "cuda12"])
def test_no_extra_installs_a_jax_whose_sums_retry(extra):
    [need] = map(Requirement, PROJECT["optional-dependencies"][extra])
    assert list(need.specifier.filter(["0.10.1", *hardware.RETRYING_VERSIONS, "0.11.1"])) == ["0.10.1", "0.11.1"]


@pytest.mark.parametrize(("version", "retries"), [("0.10.1", False), ("0.10.2", True), ("0.11.0", True)])
def test_such_a_jax_gets_its_flag_or_else_one_line(monkeypatch, caplog, version, retries):
    monkeypatch.setattr("jaxlib.__version__", version)
    monkeypatch.setattr(hardware, "find_spec", lambda name: name == "jax_cuda12_plugin")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setenv("XLA_FLAGS", "")
    devices.warn_of_slow_sums.__wrapped__()
    hardware.set_flags()
    devices.warn_of_slow_sums.__wrapped__()
    assert caplog.text.count(hardware.ATOMIC_ADDS) == os.environ["XLA_FLAGS"].count(hardware.ATOMIC_ADDS) == retries


@pytest.mark.parametrize(("version", "kept"), [((0, 9, 2), False), ((0, 10, 0), True)])
def test_macos_keeps_no_programs_under_a_jax_that_crashes_on_them(monkeypatch, version, kept):
    changes = {}
    monkeypatch.setattr(cache, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(jax.config, "update", changes.__setitem__)
    cache.keep_compiled_programs()
    assert changes.get("jax_enable_compilation_cache", True) == kept


@pytest.mark.slow
@pytest.mark.skipif(not host.MAPS.exists(), reason="only Linux limits the memory maps")
def test_a_sweep_that_compiles_more_than_the_maps_can_hold_finishes():
    program = """
import mmap, fedjax_rec as fr
from fedjax_rec.engine.machine.host import free_memory_maps
fr.use_all_cores(2)
taken = [mmap.mmap(-1, 1) for _ in range(min(free_memory_maps() - 9000, 2_000_000))]
keys = {"data.clients": 20, "data.items": 30, "rounds": 1}
print(len(fr.sweep(config=keys, grid={"model.dim": range(2, 12)})))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "10\n", done.stderr


def test_a_lower_chunk_rows_never_raises_the_estimate():
    keys = {"method": "ials", "data.clients": 20_000, "data.items": 500}
    needs = [memory.estimate(resolve([keys | {"engine.chunk_rows": x}]), None).host for x in (0, 8000, 2000, 100)]
    assert needs == sorted(needs, reverse=True)


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@every_structure()
def test_64_bit_mode_changes_only_rounding(tiny, method, request):
    tiny = suited(tiny, method)
    no_draws = {"model.dropout": 0} if method in NEXT_ITEM else {}  # which would be other numbers
    sim = fr.build(data=tiny, config=small(method) | no_draws)
    state = sim.init(jax.random.key(0))
    expected = sim.round(state, sim.hyper)
    request.getfixturevalue("x64")
    start = sim.init(jax.random.key(0))
    wider = jax.tree.map(lambda x, like: x.astype(like.dtype), state, start)
    assert_close(sim.round(wider, sim.hyper), expected, 1e-3)
    assert all(x.dtype == np.float64 for x in jax.tree.leaves(start.shared) if x.dtype.kind == "f")
    assert fr.run(data=tiny, config=small(method), rounds=2).status == "ok"


@pytest.mark.slow
def test_every_kind_of_study_runs_in_64_bit_mode(tiny, tmp_path, request):
    stored = fr.run(data=tiny, config=SMALL, rounds=2, out=tmp_path)
    request.getfixturevalue("x64")
    assert fr.load_run(tmp_path).recommend("u01", 2)["item"].equals(stored.recommend("u01", 2)["item"])
    assert fr.run(out=tmp_path, resume=True, rounds=3).status == "ok"
    assert np.isfinite(fr.skew("fedmf", tiny, SMALL, rounds=3).result.history["gamma_median"].iloc[-1])
    assert fr.privacy.audit(data=tiny, config=SMALL, rounds=1).table["auc"].between(0, 1).all()
    assert fr.vertical.train(epochs=1).auc["validation"] > 0.5
    parts = {"cohort.rule": "cluster", "client.sampler": "popularity", "server.rule": "buffered", "network.delay": 1}
    assert fr.forget(fr.run(data=tiny, config=SMALL | parts, participation=0.5, rounds=3), "u01").status == "ok"
    secret = {"cohort.rule": "poisson", "privacy.mechanism": "central-gaussian", "audit.rounds": 1}
    assert fr.privacy.audit(data=tiny, config=SMALL | secret, participation=0.5, rounds=2).table["epsilon_lower"][0] > 0


@pytest.mark.parametrize("name", mostly_slow(["calibrated-sam", "ials", "fedfm", "sasrec", "fedmf"], "calibrated-sam"))
def test_the_accelerators_branch_gives_the_cpus_results(tiny, monkeypatch, name):
    """Its forms of each operation, its sizes, its precision, and a sweep's runs in one vmap."""
    keys = SMALL | {"rounds": 2} | ({"als.shrink": 1, "als.popularity": 0} if name == "ials" else {})
    keys |= {"sequence.window": 6, "server.anneal": 2, "eval.every": 2} if name in NEXT_ITEM else {}
    data = suited(tiny, name)

    def results():
        jax.clear_caches()
        result = fr.run(name, data, keys)
        swept = fr.sweep(name, data, keys, seeds=2)["full_ndcg@10"].to_numpy()
        return parameters(result.sim, result.state), result.test, result.recommend(k=2)["score"].to_numpy(), swept

    expected = results()
    with monkeypatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", lambda *operands, cpu, default: default(*operands))
        patch.setattr(hardware, "_CPU", vars(hardware)["_ACCELERATOR"])
        patch.setattr(simulator, "platform_of", lambda mesh: "gpu")
        found = results()
    jax.clear_caches()
    assert_close(found, expected, 1e-3)


@pytest.mark.parametrize("length", [1, 50, hardware.COMPARE_UP_TO + 1])
def test_counting_by_search(length):
    few, many = (np.sort(np.random.default_rng(0).integers(0, 900, n, np.int32)) for n in (length, 333))
    assert (jax.jit(count_up_to)(few, many) == np.searchsorted(few, many, side="right")).all()


def test_bench_times_what_fits_and_says_what_does_not(monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: 2e9)
    monkeypatch.setattr(bench, "STREAMED_BYTES", 2**24)
    monkeypatch.setattr(bench, "LEAST_SECONDS", 0)
    done = command("bench", "--json", "--clients", "1000000,50")
    report = json.loads(done.stdout)
    timed, skipped = report["sizes"]
    assert (done.returncode, report["device"], report["devices"]) == (0, jax.devices()[0].device_kind, 2)
    assert timed["clients_per_s"] == pytest.approx(50 / timed["round_s"]) and min(timed.values()) > 0
    assert set(timed) > {"compile_s", "peak_memory_gb", "bandwidth_share"} and "round_s" not in skipped
    assert "2.0 GB can be had" in skipped["skipped"] and "Skipped 1,000,000 clients" in done.stderr

    shown = command("bench", "--clients", "50,1000000").stdout
    assert all(text in shown for text in ("2 CPU devices", "clients a second", "Skipped 1,000,000 clients"))


@pytest.mark.slow
def test_a_synthetic_client_moves_under_200_kb_on_an_h100():
    script = ROOT.parent / "shared" / "gpu_census.py"
    if not script.exists() or not any(map(find_spec, ("jax_cuda12_plugin", "jax_cuda13_plugin"))):
        pytest.skip("needs gpu_census.py and JAX's CUDA plugin")
    words = [sys.executable, script, "data.clients=10000", "data.items=10000", "engine.classes=4"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert json.loads(done.stdout.splitlines()[-1])["kb_a_client"] <= 200, done.stderr


def test_a_damaged_entry_of_the_cache_is_replaced(tmp_path):
    program = (
        "from fedjax_rec.engine.machine.cache import *; keep_compiled_programs(0); print(jax.jit(lambda x: x + 1)(1))"
    )

    def start():
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
        assert (done.stdout, done.stderr) == ("2\n", "")

    start()
    [entry] = tmp_path.glob("*lambda*-cache")
    entry.write_bytes(entry.read_bytes()[:40])
    start()
    assert entry.stat().st_size > 400


@pytest.mark.parametrize(("platform", "precision"), [("gpu", "HIGHEST"), ("cpu", "DEFAULT")])
def test_an_accelerator_is_asked_for_full_precision_in_every_product_and_a_cpu_in_none(
    tiny, monkeypatch, platform, precision
):
    class Again(fr.methods.FCF):
        """Another class, so that its round is traced anew."""

    monkeypatch.setattr(simulator, "platform_of", lambda mesh: platform)
    sim = fr.build(Again, tiny, SMALL)
    state = jax.eval_shape(sim.init, jax.random.key(0))
    programs = [jax.jit(lambda sim, state: (sim.round(state, {}), sim.scores(state, 0))).lower(sim, state).as_text()]

    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    product = hardware.jit_with(dict)(lambda x: x @ x)  # as vertical runs and the audit are compiled
    programs.append(jax.jit(product).lower(np.eye(2)).as_text())
    for program in programs:
        products = [line for line in program.splitlines() if "dot_general" in line]
        assert products and all(("HIGHEST, HIGHEST" in line) == (precision == "HIGHEST") for line in products)


@pytest.mark.parametrize("backend", ["gpu", "tpu"])
def test_an_accelerator_gets_no_option_of_the_cpus(monkeypatch, backend):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    options = hardware.compiler_options() | hardware.compiler_options(light=True) | hardware.repeatable_options()
    assert list(options) == (["xla_gpu_deterministic_ops"] if backend == "gpu" else [])


@pytest.mark.parametrize("words", ["--version", "--help", "run -h"])
def test_help_does_not_wait_for_the_libraries(words):
    command = [sys.executable, "-X", "importtime", "-m", "fedjax_rec", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"jax", "numpy", "pandas"}
