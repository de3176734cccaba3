"""FedMF at preset `paper`, written with pfl-research. It is run like fedjax_peer.py.

The user's vector lasts in a user state storage, as in pfl's own SCAFFOLD, and is left out of the update. pfl scales by
starting a process for each device, so this is its rate on one core; `beside_peers.py` credits it with all cores.
"""

import sys
import time

import numpy as np
import torch
from peer_data import DIM, RATE, Clients, batches, report
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.data.user_state import InMemoryUserStateStorage
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.stats import MappedVectorStatistics
from torch_model import Factorisation, adam


class Epochs(Dataset):
    """pfl does not shuffle between epochs, so one pass over this is all of a round's batches."""

    def iter(self, batch_size):
        return batches(self.metadata, self.metadata["rng"])


class PrivateVector(FederatedAveraging):
    def __init__(self, data, rng):
        super().__init__()
        self.data, self.judged, self.judging_s, self.storage = data, [], 0.0, InMemoryUserStateStorage()
        for user in range(len(data)):
            self.storage.save_state({"p": torch.from_numpy(rng.standard_normal(DIM, np.float32))}, user)

    def train_one_user(self, initial_model_state, model, user_dataset, central_context):
        module, user = model.pytorch_model, user_dataset.user_id
        module.p.data.copy_(self.storage.load_state(user)["p"])
        change, metrics = super().train_one_user(initial_model_state, model, user_dataset, central_context)
        self.storage.save_state({"p": module.p.detach().clone()}, user)
        start = time.perf_counter()
        self.judged.append(self.data.judged(user, user_dataset.metadata, module.scores()))
        self.judging_s += time.perf_counter() - start
        return MappedVectorStatistics({"Q": change["Q"], "p": 0 * change["p"]}), metrics


class Clock(TrainingProcessCallback):
    def __init__(self, algorithm):
        self.algorithm, self.start = algorithm, time.perf_counter()

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        report(time.perf_counter() - self.start - self.algorithm.judging_s, self.algorithm.judged)
        self.algorithm.judged, self.algorithm.judging_s, self.start = [], 0.0, time.perf_counter()
        return False, Metrics()


def main(path, rounds):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    data, rng = Clients(path), np.random.default_rng(0)

    def dataset(user):
        samples = data.samples(user, rng)
        return Epochs((samples["item"], samples["label"]), user_id=user, metadata=samples | {"rng": rng})

    users = FederatedDataset(dataset, get_user_sampler("minimize_reuse", list(range(len(data)))))
    module, algorithm = Factorisation(data.items), PrivateVector(data, rng)
    algorithm.run(
        NNAlgorithmParams(rounds, evaluation_frequency=rounds + 1, train_cohort_size=len(data), val_cohort_size=None),
        SimulatedBackend(training_data=users, val_data=users),
        PyTorchModel(module, adam, torch.optim.SGD(module.parameters(), 1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=RATE, local_batch_size=None),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Clock(algorithm)],
        send_metrics_to_platform=False,
    )


if __name__ == "__main__":
    main(sys.argv[2], int(sys.argv[3]))
