"""Matrix factorisation in PyTorch, for the peers that train with it."""

import torch
from peer_data import DIM


class Factorisation(torch.nn.Module):
    def __init__(self, items):
        super().__init__()
        self.Q = torch.nn.Parameter(torch.randn(items, DIM))
        self.p = torch.nn.Parameter(torch.zeros(DIM))

    def loss(self, item, label):
        scores = torch.nn.functional.embedding(item.long(), self.Q) @ self.p
        return torch.nn.functional.binary_cross_entropy_with_logits(scores, label)

    @torch.no_grad()
    def scores(self):
        return (self.Q @ self.p).numpy()

    def metrics(self, item, label):
        return {}  # pfl asks for them. Every peer is judged by `peer_data` instead


def adam(parameters, lr):
    return torch.optim.Adam(parameters, lr, fused=True)
