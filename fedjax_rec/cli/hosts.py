"""`--hosts`: several processes as one. JAX authenticates nobody, so the first listens on one address alone."""

import ipaddress
import os
import re
import socket

import jax

from fedjax_rec.engine.machine.private_jax import hosts_store
from fedjax_rec.errors import InputError

_BIND = "JAX_COORDINATOR_BIND_ADDRESS"
_PREEMPTION = "jax_enable_preemption_service"  # it would catch SIGTERM, and do nothing with it
_PATIENCE_MS = 300_000  # as long as JAX waits for a process to join


def join(hosts: str) -> None:
    if hosts == "slurm":
        if "SLURM_STEP_NODELIST" not in os.environ:
            raise InputError("--hosts slurm works only in a job step. Start the command with srun.")
        address = os.environ.get("JAX_COORDINATOR_ADDRESS") or _first_of_slurm()
        count = int(os.environ["SLURM_NTASKS"])
        index = int(os.environ["SLURM_PROCID"])
        one_machine = os.environ.get("SLURM_STEP_NUM_NODES") == "1"
        advice = "Set JAX_COORDINATOR_ADDRESS to IP:PORT, with the first node's address on the cluster's network."
    else:
        found = re.fullmatch(r"(.+:\d+),(\d+),(\d+)", hosts)
        if not found or int(found[3]) >= int(found[2]):
            raise InputError(
                f"--hosts takes slurm, or HOST:PORT,COUNT,INDEX with INDEX from 0 to COUNT - 1, not {hosts!r}."
            )
        address = found[1]
        count = int(found[2])
        index = int(found[3])
        one_machine = False
        advice = "Give the first host's IP address on the network that the others share, or 127.0.0.1 on one machine."
    own = _listening_address(os.environ.get(_BIND) or address, one_machine, advice) if index == 0 else None
    if _PREEMPTION in jax.config.values:  # JAX 0.7 cannot turn it off
        jax.config.update(_PREEMPTION, False)
    detection = "slurm" if hosts == "slurm" else "deactivate"
    jax.distributed.initialize(address, count, index, coordinator_bind_address=own, cluster_detection_method=detection)
    _take_equal_cores(count, index)


def _first_of_slurm() -> str:
    """The first name of a list such as `node[01-04,07],gpu1`, and the port that JAX would derive from the job."""
    first_of_each_range = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ["SLURM_STEP_NODELIST"])
    port = os.environ.get("JAX_COORDINATOR_PORT") or 61440 + int(os.environ["SLURM_JOB_ID"]) % 4096
    return f"{first_of_each_range.partition(',')[0]}:{port}"


def _listening_address(address: str, one_machine: bool, advice: str) -> str:
    """IP:PORT. Left to itself, JAX would take every interface."""
    name, _, port = address.rpartition(":")
    name = name.strip("[]")
    subject = _BIND if os.environ.get(_BIND) else "--hosts"
    try:
        found = [ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(name, None)]
    except (OSError, UnicodeError) as error:
        raise InputError(f"{subject}: cannot find the address of {name!r}. {advice}") from error
    if any((getattr(ip, "ipv4_mapped", None) or ip).is_unspecified for ip in found):
        raise InputError(f"{subject}: {name} stands for every interface, on which anyone could join. {advice}")
    chosen = min(found, key=lambda ip: (ip.is_loopback, ip.version))
    if chosen.is_loopback and not (one_machine or name in ("localhost", str(chosen))):
        raise InputError(f"{subject}: here {name} is {chosen}, which no other host can reach. {advice}")
    return f"{chosen}:{port}" if chosen.version == 4 else f"[{chosen}]:{port}"


def _take_equal_cores(count: int, index: int) -> None:
    """JAX needs as many devices in each process, so all take the fewest. No device exists yet to send that by."""
    if store := hosts_store():
        store.key_value_set(f"fedjax-rec/cores/{index}", str(jax.config.values["jax_num_cpu_devices"]))
        cores = [int(store.blocking_key_value_get(f"fedjax-rec/cores/{i}", _PATIENCE_MS)) for i in range(count)]
        jax.config.update("jax_num_cpu_devices", min(cores))
