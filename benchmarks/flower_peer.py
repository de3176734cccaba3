"""FedMF at preset `paper`, written as a Flower app and run in its simulation. It is run like fedjax_peer.py.

The user's vector lasts in `context.state`, and each core runs one client at a time. Ray listens on every interface, and
asks for cloud metadata even with its usage statistics off, so `peers.py` starts this with no network but loopback.
"""

import functools
import os
import sys
import time

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from peer_data import DIM, RATE, Clients, batches, report
from torch_model import Factorisation, adam

client_app, server_app = ClientApp(), ServerApp()
clients_in = functools.cache(Clients)


@client_app.train()
def train(message, context):
    config, user = message.content["config"], int(context.node_config["partition-id"])
    data, rng = clients_in(config["path"]), np.random.default_rng([user, config["server-round"]])
    if "own" not in context.state:
        context.state["own"] = ArrayRecord({"p": torch.from_numpy(rng.standard_normal(DIM, np.float32))})
    module = Factorisation(data.items)
    module.load_state_dict(message.content["arrays"].to_torch_state_dict() | context.state["own"].to_torch_state_dict())
    samples, optimizer = data.samples(user, rng), adam(module.parameters(), RATE)
    for batch in batches(samples, rng):
        optimizer.zero_grad()
        module.loss(*map(torch.from_numpy, batch)).backward()
        optimizer.step()
    context.state["own"] = ArrayRecord({"p": module.p.detach()})
    loss, hit = data.judged(user, samples, module.scores())
    metrics = MetricRecord({"loss": loss, "hit": hit, "num-examples": 1})
    return Message(RecordDict({"arrays": ArrayRecord({"Q": module.Q.detach()}), "metrics": metrics}), reply_to=message)


class Timed(FedAvg):
    def configure_train(self, *arguments):
        self.began = time.perf_counter()
        return super().configure_train(*arguments)

    def aggregate_train(self, *arguments):
        arrays, metrics = super().aggregate_train(*arguments)
        report(time.perf_counter() - self.began, [(metrics["loss"], metrics["hit"])])
        return arrays, metrics


@server_app.main()
def serve(grid, context):
    path, rounds = sys.argv[2], int(sys.argv[3])
    data = clients_in(path)
    torch.manual_seed(0)
    table = ArrayRecord({"Q": Factorisation(data.items).Q.detach()})
    strategy = Timed(fraction_evaluate=0, min_train_nodes=len(data), min_available_nodes=len(data))
    strategy.start(grid, table, rounds, train_config=ConfigRecord({"path": path}))


if __name__ == "__main__":
    from flower_peer import client_app  # so that Ray's workers import it, and keep their data

    resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0.0}, "init_args": {"num_cpus": os.cpu_count()}}
    run_simulation(server_app, client_app, len(clients_in(sys.argv[2])), backend_config=resources)
