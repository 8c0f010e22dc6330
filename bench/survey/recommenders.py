"""Recommenders: two click-through models, and two that read a user's history."""

import itertools

import torch
from torch import nn

from bench.survey.export import Recipe

ITEMS, FIELDS, DENSE, HISTORY = 20_000, 26, 13, 50


def mlp(*widths, activation=nn.ReLU):
    layers = [(nn.Linear(*pair), activation()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*sum(layers, ())[:-1])


class Dlrm(nn.Module):
    """Bags of embeddings, given by offsets, and the dot products of all pairs of them."""

    TABLES, WIDTH = 8, 32

    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(ITEMS, self.WIDTH, mode="sum") for _ in range(self.TABLES))
        self.pairs = torch.tril_indices(self.TABLES + 1, self.TABLES + 1, -1)
        self.bottom = mlp(DENSE, 512, 256, self.WIDTH)
        self.top = mlp(self.WIDTH + self.pairs.shape[1], 512, 256, 1)

    def forward(self, dense, indices, offsets):
        x = self.bottom(dense)
        features = torch.stack([x, *(bag(indices[i], offsets[i]) for i, bag in enumerate(self.bags))], 1)
        products = (features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([x, products], 1)).sigmoid()


def _bags(batch):
    offsets = torch.randint(0, 10 * batch, (Dlrm.TABLES, batch)).sort().values
    offsets[:, 0] = 0
    indices = torch.randint(0, ITEMS, (Dlrm.TABLES, 10 * batch))
    return {"dense": torch.randn(batch, DENSE), "indices": indices, "offsets": offsets}


class DeepFm(nn.Module):
    """A factorization machine beside an MLP, with a table for each field."""

    def __init__(self, width=16):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ITEMS // 10, width) for _ in range(FIELDS))
        self.linear = nn.Embedding(FIELDS * ITEMS // 10, 1)
        self.deep = mlp(FIELDS * width + DENSE, 400, 400, 1)

    def forward(self, dense, fields):
        x = torch.stack([table(fields[:, i]) for i, table in enumerate(self.tables)], 1) / 10
        first_order = self.linear(fields + torch.arange(FIELDS) * (ITEMS // 10)).sum(1) / 10
        second_order = (x.sum(1) ** 2 - (x**2).sum(1)).sum(1, keepdim=True) / 2
        return (first_order + second_order + self.deep(torch.cat([x.flatten(1), dense], 1))).sigmoid()


def _fields(batch):
    return {"dense": torch.randn(batch, DENSE), "fields": torch.randint(0, ITEMS // 10, (batch, FIELDS))}


class SasRec(nn.Module):
    """Causal self-attention over the history. It returns the best items that the user has not seen."""

    def __init__(self, width=64):
        super().__init__()
        self.items, self.positions = nn.Embedding(ITEMS, width), nn.Embedding(HISTORY, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True) for _ in range(2)
        )

    def forward(self, history):
        x = (self.items(history) + self.positions.weight) * (history > 0)[..., None]
        for layer in self.layers:
            x = layer(x, torch.ones(HISTORY, HISTORY, dtype=torch.bool).triu(1))
        scores = x[:, -1] @ self.items.weight.T
        return tuple(scores.scatter(1, history, -torch.inf).topk(10))


def _history(batch):
    is_padding = torch.arange(HISTORY) < torch.randint(0, HISTORY, (batch, 1))
    return {"history": torch.randint(1, ITEMS, (batch, HISTORY)).masked_fill(is_padding, 0)}


class Din(nn.Module):
    """Deep Interest Network: an MLP weighs each item of the history against the candidate."""

    def __init__(self, width=32):
        super().__init__()
        self.items = nn.Embedding(ITEMS, width)
        self.weigh = mlp(4 * width, 80, 40, 1, activation=nn.Sigmoid)
        self.top = nn.Sequential(nn.BatchNorm1d(2 * width), mlp(2 * width, 200, 80, 1, activation=nn.PReLU))

    def forward(self, history, candidate):
        keys, item = self.items(history), self.items(candidate)
        query = item[:, None].expand_as(keys)
        scores = self.weigh(torch.cat([query, keys, query - keys, query * keys], -1)).squeeze(-1)
        weights = scores.masked_fill(history == 0, -1e9).softmax(-1)
        return self.top(torch.cat([(weights[..., None] * keys).sum(1), item], 1)).sigmoid()


def _history_and_candidate(batch):
    return _history(batch) | {"candidate": torch.randint(1, ITEMS, (batch,))}


RECIPES = {
    "dlrm": Recipe(Dlrm, _bags, (2,), (256,)),
    "deep_fm": Recipe(DeepFm, _fields, (1,), (2048,), dynamo=True),
    "sas_rec": Recipe(SasRec, _history, (1,), (256,), dynamo=True),
    "din": Recipe(Din, _history_and_candidate, (1,), (1024,)),
}
