"""`--hosts`. JAX's own joining is replaced here, so nothing listens or connects."""

import socket

import jax
import pytest
from helpers import command

from fedjax_rec.cli.hosts import join

SLURM = {"SLURM_JOB_ID": 4096, "SLURM_STEP_NODELIST": "node[0-1]", "SLURM_NTASKS": 2, "SLURM_PROCID": 0}


@pytest.fixture
def joined(monkeypatch):
    """The options of each call to JAX. Names resolve to the addresses in `joined.addresses`."""

    class Calls(list):
        addresses = ()

    calls = Calls()
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (x, 0)) for x in calls.addresses])
    for name in ("JAX_COORDINATOR_BIND_ADDRESS", "JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_PORT"):
        monkeypatch.delenv(name, raising=False)
    for name, value in (SLURM | {"SLURM_LOCALID": 0, "SLURM_STEP_NUM_NODES": 2}).items():
        monkeypatch.setenv(name, str(value))
    return calls


@pytest.mark.parametrize(
    ("hosts", "addresses", "expected"),
    [
        ("node0:7000,2,0", ["192.0.2.5"], "192.0.2.5:7000"),
        ("node0:7000,2,0", ["127.0.1.1", "2001:db8::5"], "[2001:db8::5]:7000"),
        ("127.0.0.1:7000,2,0", ["127.0.0.1"], "127.0.0.1:7000"),
        ("localhost:7000,2,0", ["::1", "127.0.0.1"], "127.0.0.1:7000"),
        ("slurm", ["192.0.2.5"], "192.0.2.5:61440"),
    ],
)
def test_the_first_host_listens_on_one_address(joined, hosts, addresses, expected):
    joined.addresses = addresses
    join(hosts)
    assert joined[0]["coordinator_bind_address"] == expected
    assert not jax.config.values.get("jax_enable_preemption_service")


@pytest.mark.parametrize(
    ("hosts", "address", "advice"),
    [
        ("node0:7000,2,0", "127.0.1.1", "Give the first host's IP address"),
        ("0.0.0.0:7000,2,0", "0.0.0.0", "every interface"),
        ("[::]:7000,2,0", "::", "every interface"),
        ("slurm", "127.0.1.1", "Set JAX_COORDINATOR_ADDRESS"),
    ],
)
def test_a_name_that_cannot_be_listened_on_safely_is_refused(joined, hosts, address, advice):
    joined.addresses = [address]
    done = command("run", "--hosts", hosts)
    assert done.returncode == 2 and advice in done.stderr and not joined
