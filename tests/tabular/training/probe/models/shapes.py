"""Models that raise. `says` is what the user must be told, and `# here` marks the line."""

import torch
from torch import nn
from torch.nn import functional as F


class FixedInputWidth(nn.Module):
    says = ("body.0 (Linear) expects 10 features, but got 93", "names in_features")

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, x):
        return self.body(x)  # here


class WrongFlattenedSize(nn.Module):
    says = ("head (Linear) expects 160 features, but got 72", "in_features=72", "MaxPool1d")

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(), nn.MaxPool1d(2))
        self.head = nn.Linear(8 * 20, 3)

    def forward(self, dna, age):
        return self.head(self.features(dna.transpose(1, 2)).flatten(1))  # here


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x)


class NestedBlock(nn.Module):
    says = ("blocks.1.norm (LayerNorm) expects a shape that ends in [32]", "normalized_shape=16")

    def __init__(self, in_features):
        super().__init__()
        self.stem, self.head = nn.Linear(in_features, 16), nn.Linear(16, 3)
        self.blocks = nn.Sequential(Block(16), Block(32))

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


class ChannelsLast(nn.Module):
    says = ("conv (Conv1d) expects [B, 4 channels, length]", ".transpose(1, 2)")

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 3, 5)

    def forward(self, dna, age):
        return self.conv(dna).amax(2)  # here


class ConvolutionOnTheMatrix(nn.Module):
    says = ("conv (Conv1d) expects [B, 4 channels, length]", "holds all inputs as one matrix")

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 3, 5)

    def forward(self, x):
        return self.conv(x).amax(2)  # here


class KernelTooLong(nn.Module):
    says = ("body.2 (Conv1d) needs a size of at least 9 for its kernel, but got 3",)

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(4, 8, 9), nn.MaxPool1d(4), nn.Conv1d(8, 3, 9))

    def forward(self, dna, age):
        return self.body(dna.mT).amax(2)  # here


class NormOfAnotherWidth(nn.Module):
    says = ("norm (BatchNorm1d) expects 32 channels in dimension 1, but got 3", "num_features=3")

    def __init__(self, in_features):
        super().__init__()
        self.linear, self.norm = nn.Linear(in_features, 3), nn.BatchNorm1d(32)

    def forward(self, x):
        return self.norm(self.linear(x))  # here


class RecurrentTuple(nn.Module):
    says = ("head (Linear) expects a tensor, but got a tuple", "Take one")

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, dna, age):
        return self.head(self.lstm(dna))  # here


class RecurrentInputSize(nn.Module):
    says = ("gru (GRU) expects 5 features at each step, but got 4", "input_size=4")

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(5, 3, batch_first=True)

    def forward(self, dna, age):
        return self.gru(dna)[1][0]  # here


class HiddenStateRowsFirst(nn.Module):
    says = ("gru (GRU) expects a hidden state [1, 7, 3], but got [7, 1, 3]", "batch_first")

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 3, batch_first=True)

    def forward(self, dna, age):
        return self.gru(dna, torch.zeros(len(dna), 1, 3))[1][0]  # here


class AttentionWithoutProjection(nn.Module):
    says = ("encoder.layers.0.self_attn (MultiheadAttention) expects 16 features", "got 4")

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, dna, age):
        return self.encoder(dna).mean(1)[:, :3]  # here


class HeadsThatDoNotDivide(nn.Module):
    says = ("Building the model failed", "divisible by num_heads")

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(10, 4)  # here

    def forward(self, x):
        return self.attention(x, x, x)[0]


class EmbeddingWithoutSpareCodes(nn.Module):
    says = ("embed (Embedding) has 4 rows", "but got 4", "schema['site'].size")

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4, 3)

    def forward(self, site, age):
        return self.embed(site)  # here


class EmbeddingOfOneHot(nn.Module):
    says = ("embed (Embedding) expects int64 indices, but got float32", ".argmax(-1)")

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4, 3)

    def forward(self, dna, age):
        return self.embed(dna).mean(1)  # here


class WithHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 3)


class StackOfUnequalColumns(WithHead):
    says = ("torch.stack", "needs tensors of one shape, but got [7], [7, 6]", "torch.cat")

    def forward(self, age, assay):
        return self.head(torch.stack([age, assay], dim=1))  # here


class StackAlongTheRows(WithHead):
    says = ("head (Linear) expects 6 features, but got 7 in [6, 7]", "dim=1")

    def forward(self, age, dose):
        return self.head(torch.stack([age, dose] * 3))  # here


class CatOfNumbers(WithHead):
    says = ("torch.cat", "got [7], [7]", "torch.stack")

    def forward(self, age, dose):
        return self.head(torch.cat([age, dose], dim=1))  # here


class CatOfNumberAndVector(WithHead):
    says = ("torch.cat", "got [7], [7, 6]", ".unsqueeze(1)")

    def forward(self, age, assay):
        return self.head(torch.cat([age, assay], dim=1))  # here


class CatWithoutDim(WithHead):
    says = ("torch.cat", "got [7, 1], [7, 6]", "dim=1")

    def forward(self, age, assay):
        return self.head(torch.cat([age[:, None], assay]))  # here


class ViewOfTheWrongWidth(WithHead):
    says = ("view", "cannot make [-1, 64]", "of [7, 20, 4]", ".flatten(1) for [7, 80]")

    def forward(self, dna, age):
        return self.head(dna.view(-1, 64))  # here


class ViewWithAFixedBatchSize(WithHead):
    says = ("cannot make [32, -1]", "len(x), in place of 32")

    def forward(self, assay, age):
        return self.head(assay.view(32, -1))  # here


class ViewAfterTranspose(WithHead):
    says = ("view", "Use .reshape")

    def forward(self, dna, age):
        return self.head(dna.transpose(1, 2).view(len(dna), -1))  # here


class ProductWithoutTranspose(WithHead):
    says = ("'@'", "got [7, 6] and [3, 6]", "Transpose the second")

    def forward(self, assay, age):
        return assay @ self.head.weight  # here


class EinsumOfUnequalSizes(WithHead):
    says = ("torch.einsum", "'d' is 4 in [7, 20, 4] and 6 in [3, 6]")

    def forward(self, dna, age):
        return torch.einsum("bld,cd->bc", dna, self.head.weight)  # here


class SkipOfAnotherWidth(WithHead):
    says = ("'+'", "cannot combine [7, 6] with [7, 3]", "skip connection")

    def forward(self, assay, age):
        return assay + self.head(assay)  # here


class ScaledByAColumn(WithHead):
    says = ("'*'", "cannot combine [7, 6] with [7]", "[..., None]")

    def forward(self, assay, dose):
        return self.head(assay * dose)  # here


class MatrixTakenForADict(WithHead):
    says = ("needs a dict to look up 'assay', but got a tensor", "holds all inputs as one matrix")

    def forward(self, batch):
        return self.head(batch["assay"])  # here


class MatrixTakenForASequence(WithHead):
    says = ("names 3 dimensions, but [7, 93] has 2", "holds all inputs as one matrix")

    def forward(self, x):
        return self.head(x.permute(0, 2, 1))  # here


class ShapeUnpacked(WithHead):
    says = ("ShapeUnpacked.forward failed on [7, 93]", "holds all inputs as one matrix")

    def forward(self, x):
        rows, length, _ = x.shape  # here
        return self.head(x.view(rows, length))


class CodesIntoLinear(WithHead):
    says = ("head (Linear) has float32 weights, but got int64", "nn.Embedding")

    def forward(self, site, age):
        return self.head(site[:, None].expand(-1, 6))  # here


class DoubleFromNumpy(WithHead):
    says = ("head (Linear) has float32 weights, but got float64", ".float()")

    def forward(self, assay, age):
        return self.head(assay * torch.ones(6, dtype=torch.float64))  # here


class ConstantOnAnotherDevice(WithHead):
    says = ("needs its tensors on one device", "on cpu", "on meta", "register_buffer")

    def forward(self, assay, age):
        return self.head(assay + torch.ones(6, device="meta"))  # here


class SqueezedBeforeJoining(WithHead):
    says = ("in evaluation", "got [4], [1, 2]", "one row", "squeeze()")

    def forward(self, dna, assay):
        pooled = F.adaptive_max_pool1d(dna.mT, 1).squeeze()
        return self.head(torch.cat([pooled, assay[:, :2]], dim=1))  # here


class ChangedInPlace(WithHead):
    says = ("changed in place", "x = x + y")

    def forward(self, assay, age):
        hidden = self.head(assay).tanh()
        hidden += 1  # here
        return hidden


class MisspeltAttribute(WithHead):
    says = ("MisspeltAttribute.forward failed", "no attribute 'haed'")

    def forward(self, assay, age):
        return self.haed(assay)  # here


class FloatTargetInOwnLoss(WithHead):
    says = ("For the label 'kind', F.cross_entropy needs int64 class indices", ".long()")

    def forward(self, assay, age):
        return self.head(assay)

    def loss(self, output, labels, mask):
        return F.cross_entropy(output, labels["kind"].float())  # here


class LabelsTakenForATensor(FloatTargetInOwnLoss):
    says = ("needs tensors, but got a dict, {kind: [7] int64}", "['kind']")

    def loss(self, output, labels, mask):
        return F.cross_entropy(output, labels)  # here


class LossWithoutTheMask(FloatTargetInOwnLoss):
    says = ("takes (output, target)", "loss(self, output, labels, mask)")

    def loss(self, output, target):
        return F.cross_entropy(output, target)
