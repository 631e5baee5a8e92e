"""Models about which there is nothing to say."""

import math
import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint


class Linear(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.head = nn.Linear(in_features, out_features)

    def forward(self, x):
        return self.head(x)


class NormalisedMlp(nn.Sequential):
    def __init__(self, in_features, out_features):
        hidden = [nn.Linear(in_features, 16), nn.BatchNorm1d(16), nn.ReLU(True), nn.Dropout(0.3)]
        super().__init__(*hidden, nn.Linear(16, out_features))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(4, 8, 5), nn.BatchNorm1d(8), nn.GELU(), nn.MaxPool1d(2))
        self.head = nn.Linear(8 * 8 + 1, 3)

    def forward(self, dna, age):
        return self.head(torch.cat([self.body(dna.mT).flatten(1), age[:, None]], dim=1))


class LazyImageNet(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(3)]
        self.body = nn.Sequential(*layers)

    def forward(self, **inputs):
        return self.body(inputs["dna"].unsqueeze(1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 16), nn.Linear(16, 3)
        self.places = nn.Parameter(torch.zeros(20, 16))
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, dna, dna_lengths):
        padding = torch.arange(20) >= dna_lengths[:, None]
        steps = self.encoder(self.embed(dna) + self.places, src_key_padding_mask=padding)
        return self.head(steps[:, 0])


class MaskedAttentionPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.values = nn.Linear(4, 1), nn.Linear(4, 3)

    def forward(self, dna, dna_lengths):
        scores = self.score(dna).squeeze(2)
        scores = scores.masked_fill(torch.arange(20) >= dna_lengths[:, None], -math.inf)
        return torch.einsum("bl,blc->bc", scores.softmax(1), self.values(dna))


class PackedLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 8, 2, batch_first=True, bidirectional=True, dropout=0.1)
        self.head = nn.Linear(16, 3)

    def forward(self, dna, dna_lengths):
        packed = pack_padded_sequence(dna, dna_lengths, batch_first=True, enforce_sorted=False)
        _, (hidden, _) = self.lstm(packed)
        return self.head(torch.cat([hidden[-2], hidden[-1]], dim=1))


class UnrolledCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(4, 8), nn.Linear(8, 3)

    def forward(self, dna, age):
        hidden = None
        for step in dna.unbind(1):
            hidden = self.cell(step, hidden)
        return self.head(hidden)


class Embeddings(nn.Module):
    labels = ("price",)

    def __init__(self, schema):
        super().__init__()
        self.site = nn.Embedding(schema["site"].size, 4, padding_idx=0)
        self.head = nn.Linear(6, 1)

    def forward(self, site, age, age_missing):
        numbers = torch.stack([age, age_missing.float()], dim=1)
        return self.head(torch.cat([self.site(site), numbers], dim=1))


class FrozenBody(Linear):
    def __init__(self, in_features):
        super().__init__(16, 3)
        self.body = nn.Linear(in_features, 16).requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            features = self.body(x)
        return self.head(features)


class ZeroInitialisedHead(Linear):
    def __init__(self, in_features):
        super().__init__(16, 3)
        self.body = nn.utils.parametrizations.weight_norm(nn.Linear(in_features, 16))
        nn.init.zeros_(self.head.weight)
        nn.init.constant_(self.head.bias, 1 / 3)

    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=False))


class StochasticDepth(Linear):
    def __init__(self, in_features):
        super().__init__(in_features, 3)
        self.blocks = nn.ModuleList(nn.Linear(3, 3) for _ in range(6))

    def forward(self, x):
        x = self.head(x)
        for block in self.blocks:
            if not self.training or torch.rand(()) < 0.5:
                x = x + block(x)
        return x


class ScriptedHead(Linear):
    def __init__(self, in_features):
        super().__init__(in_features, 3)
        with warnings.catch_warnings(action="ignore"):
            self.head = torch.jit.script(self.head)


class Gated(Linear):
    def forward(self, x):
        return self.head(x).sigmoid() * self.head(x)


class LogSoftmax(Linear):
    def forward(self, x):
        return self.head(x).log_softmax(1)


class Squeezed(Linear):
    labels = ("price",)

    def forward(self, x):
        return self.head(x).squeeze()


class SeveralLabels(Linear):
    labels = ("kind", "price", "task0")

    def forward(self, x):
        return dict(zip(self.labels, self.head(x).split([3, 1, 1], dim=1), strict=True))


class FocalLoss(Linear):
    def loss(self, output, labels, mask):
        losses = F.cross_entropy(output, labels["kind"], reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses * mask["kind"]).mean()


class RankingLoss(Linear):
    labels = ("price",)

    def loss(self, output, labels, mask):
        signs = (labels["price"][:, None] - labels["price"]).sign()
        return F.softplus(-signs * (output - output.squeeze(1))).mean()


class MarginBetweenClasses(Linear):
    labels = ("rare",)

    def loss(self, output, labels, mask):
        scores, is_positive = output[:, 1] - output[:, 0], labels["rare"] == 1
        return F.softplus(scores[~is_positive] - scores[is_positive][:, None]).mean()


class LearnedVariance(Linear):
    labels = ("price",)

    def __init__(self, in_features):
        super().__init__(in_features, 1)
        self.spread = nn.Linear(in_features, 1)

    def forward(self, x):
        return {"price": self.head(x)[:, 0], "variance": self.spread(x)[:, 0].exp()}

    def loss(self, output, labels, mask):
        return F.gaussian_nll_loss(output["price"], labels["price"], output["variance"])


class ManySparseTasks(Linear):
    labels = tuple(f"task{n}" for n in range(10))

    def __init__(self, in_features):
        super().__init__(in_features, 10)
        self.log_scales = nn.Parameter(torch.zeros(10))

    def loss(self, output, labels, mask):
        errors = [(output[:, n] - labels[name])[mask[name]] for n, name in enumerate(labels)]
        losses = torch.stack([error.square().mean() for error in errors])
        return (losses / self.log_scales.exp() + self.log_scales).sum()
