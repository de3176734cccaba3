"""What other tools call our keys and methods, so that an error can point to ours."""

import re

# Our word, or advice, and the words of FedJAX, Flower, RecBole and the papers' scripts.
_KEYS = {
    "participation, a share of the clients": "clients_per_round num_clients_per_round fraction_fit fraction_train frac "
    "client_fraction clients_sample_ratio sample_ratio sample_rate cohort_size",
    "client.lr, or server.lr for the server": "lr learning_rate local_lr client_lr client_learning_rate",
    "server.lr": "server_lr server_learning_rate global_lr",
    "rounds": "num_rounds num_round num_server_rounds n_rounds communication_rounds global_epochs",
    "client.epochs, or rounds for the whole run": "epochs num_epochs local_epochs local_epoch local_ep",
    "client.batch_size": "batch_size local_bs train_batch_size client_batch_size",
    "client.negatives": "negatives num_negative num_negatives num_neg num_ng neg_num",
    "client.optimizer, or server.optimizer": "optimizer optimiser learner",
    "model.dim": "dim latent_dim embedding_size embedding_dim embed_dim emb_dim factors factor_num num_factors",
    "private.weight_decay, or server.weight_decay": "weight_decay l2 l2_regularization reg",
    "data.source, or --data": "dataset data_path",
    "data.clients": "clients num_clients n_clients num_users num_supernodes",
    "method": "algorithm algo strategy",
    "server.rule": "aggregator aggregation defense defence",
    "eval.k": "k topk top_k",
    "eval.every": "eval_every eval_step eval_frequency",
    "eval.patience": "patience stopping_step early_stopping",
    "privacy.epsilon, or privacy.epsilon_total": "epsilon eps target_epsilon",
    "privacy.clip": "clip clip_norm clipping_norm l2_norm_clip max_grad_norm",
    "privacy.noise, which is the multiplier times privacy.clip": "noise_multiplier",
    "prox.mu": "mu proximal_mu",
    "sam.rho_shared, or sam.rho_private": "rho",
}
_METHODS = {
    "fedmf, which is FedAvg on matrix factorisation": "fedavg",
    "fedmf with client.epochs=1": "fedsgd",
    "fedmf with server.optimizer=fedadam, fedyogi or fedadagrad": "fedadam fedyogi fedadagrad fedopt",
    "fedmf with server.optimizer=momentum": "fedavgm",
    "fedmf with a server.rule: median, trimmed-mean or krum": "fedmedian fedtrimmedavg krum multikrum",
    "fedmf with server.rule=buffered": "fedbuff",
    "fedmf with cohort.rule=cluster": "fedfast",
    "fedmf with cohort.rule=poisson and privacy.mechanism=central-gaussian": "dpfedavg",
    "fedncf, or fedrecgel for NeuMF": "ncf neumf",
    "fedfm": "fm lightfm",
    "central-mf": "mf bpr bprmf",
    "ials": "als wrmf wmf",
    "popularity": "pop mostpop toppop",
}


def _ours(word: str, table: dict[str, str]) -> str | None:
    plain = re.sub(r"[-_ ]", "", word.lower())
    for ours, theirs in table.items():
        if plain in theirs.replace("_", "").split():
            return f"Here, that is {ours}."
    return None


def our_key(word: str) -> str | None:
    return _ours(word, _KEYS)


def our_method(word: str) -> str | None:
    return _ours(word, _METHODS)
