"""Models that torch would train. `says` or `warns` is what the user must be told."""

import torch
from torch import nn
from torch.nn import functional as F


class Linear(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.head = nn.Linear(in_features, out_features)

    def forward(self, x):
        return self.head(x)


class SquareOutput(Linear):
    labels = ("price",)
    says = ("[7, 7]", "'price'", "broadcasting")

    def forward(self, x):
        return self.head(x) + x[:, 0]  # here


class SquareOutputWithOwnLoss(SquareOutput):
    says = ("[7, 7]", "'price'")

    def loss(self, output, labels, mask):
        return (output - labels["price"]).abs().mean()  # here


class ColumnAgainstLabel(Linear):
    labels = ("price",)
    says = ("For the label 'price'", "broadcasts the output [7, 1] against [7]", ".squeeze(-1)")

    def loss(self, output, labels, mask):
        return ((output - labels["price"]) ** 2).mean()  # here


class ColumnAgainstLabelInCriterion(ColumnAgainstLabel):
    def loss(self, output, labels, mask):
        return nn.HuberLoss()(output, labels["price"])  # here


class ColumnAgainstMask(ColumnAgainstLabel):
    def loss(self, output, labels, mask):
        errors = (output - labels["price"][:, None]) ** 2
        return (errors * mask["price"]).mean()  # here


class ErrorsAgainstAColumnOfScales(ColumnAgainstLabel):
    says = ("For the label 'price'", "to [7, 7]")

    def loss(self, output, labels, mask):
        errors = (output[:, 0] - labels["price"]) ** 2
        return (errors / output.exp()).mean()  # here


class TooManyClasses(Linear):
    says = ("[7, 10]", "'kind' has 3 classes", "3 outputs")

    def __init__(self, in_features):
        super().__init__(in_features, 10)


class TooManyClassesWithOwnLoss(TooManyClasses):
    def loss(self, output, labels, mask):
        return F.cross_entropy(output, labels["kind"])


class OneLogitForThreeClasses(Linear):
    says = ("[7, 1]", "'kind' has 3 classes", "3 outputs")

    def __init__(self, in_features):
        super().__init__(in_features, 1)


class HeadsSwapped(Linear):
    labels = ("kind", "rare")
    says = ("[7, 2]", "'kind' has 3 classes")

    def forward(self, x):
        return dict(zip(("rare", "kind"), self.head(x).split([3, 2], 1), strict=True))


class Softmax(Linear):
    says = ("'kind' is the result of a softmax", "CrossEntropyLoss", "return the logits")

    def forward(self, x):
        return F.softmax(self.head(x), dim=1)  # here


class SoftmaxLayer(Linear):
    says = ("'kind' is the result of a softmax", "body.1")

    def __init__(self, in_features):
        nn.Module.__init__(self)
        self.body = nn.Sequential(nn.Linear(in_features, 3), nn.Softmax(dim=1))

    def forward(self, x):
        return self.body(x)  # here


class SoftmaxWrittenOut(Linear):
    says = ("'kind' is the result of a softmax",)

    def forward(self, x):
        scores = self.head(x).exp()
        return scores / scores.sum(1, keepdim=True)  # here


class SoftmaxInOwnLoss(Linear):
    says = ("For the label 'kind', F.cross_entropy needs raw logits", "a softmax")

    def loss(self, output, labels, mask):
        return F.cross_entropy(output.softmax(1), labels["kind"])  # here


class LogitsIntoNll(Linear):
    says = ("For the label 'kind', F.nll_loss needs log-probabilities",)

    def loss(self, output, labels, mask):
        return F.nll_loss(output, labels["kind"])  # here


class ForgottenLayer(Linear):
    says = ("No gradient reaches extra.weight, extra.bias", "forward never calls extra")

    def __init__(self, in_features):
        super().__init__(in_features, 3)
        self.extra = nn.Linear(3, 3)  # here


class DetachedBody(ForgottenLayer):
    says = ("No gradient reaches head.weight, head.bias", ".detach()")

    def forward(self, x):
        return self.extra(self.head(x).detach())


class DetachedOutput(Linear):
    says = ("head.weight", ".detach()")

    def forward(self, x):
        return self.head(x).detach()


class LayersInAPlainList(Linear):
    says = ("The Linear that is called at silent.py:", "nn.ModuleList")

    def __init__(self, in_features):
        super().__init__(16, 3)
        self.hidden = [nn.Linear(in_features, 16)]

    def forward(self, x):
        return self.head(self.hidden[0](x))


class LogOfStandardisedInput(Linear):
    says = ("The loss of the label 'kind' is NaN", "It began with torch.log")

    def forward(self, x):
        return self.head(torch.log(x + 1e-6))  # here


class DivisionInOwnLoss(Linear):
    says = ("The loss for 'kind' is infinite", "It began with '/'")

    def loss(self, output, labels, mask):
        return F.cross_entropy(output, labels["kind"]) / (~mask["kind"]).sum()  # here


class RootAtZero(Linear):
    says = ("the gradient of head.weight, head.bias is not", "sqrt")

    def forward(self, x):
        hidden = self.head(x)
        return (hidden * (hidden > 0)).sqrt()


class RecurrenceOverTheRows(nn.Module):
    warns = "depends on the other rows of its batch"

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 16), nn.Linear(16, 3)

    def forward(self, dna, age):
        return self.head(self.lstm(dna)[0].mean(1))


class DropoutInEvaluation(Linear):
    warns = "is random in evaluation"

    def forward(self, x):
        return self.head(F.dropout(x, 0.5))


class SigmoidForAStandardisedNumber(Linear):
    labels = ("price",)
    says = ("'price' is the result of a sigmoid", "standardize: false")

    def forward(self, x):
        return self.head(x).sigmoid()


class SoftmaxInEvaluation(Linear):
    says = ("'kind' is the result of a softmax", "return the logits")

    def forward(self, x):
        return self.head(x) if self.training else self.head(x).softmax(1)


class SigmoidInEvaluation(Linear):
    says = ("'kind' is the result of a sigmoid", "return the logits")

    def forward(self, x):
        return self.head(x) if self.training else self.head(x).sigmoid()


class OneLogitInOwnLoss(Linear):
    says = ("ignores the output for the class 'x' of 'kind'",)

    def loss(self, output, labels, mask):
        return F.binary_cross_entropy_with_logits(output[:, 1], (labels["kind"] == 1).float())


class ExpertThatNoRowChooses(nn.Module):
    warns = "No gradient reaches experts.2.weight"

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 3) for _ in range(3))

    def forward(self, assay, age):
        choice, output = (age > 0).long() + (age > 9), assay.new_zeros(len(age), 3)
        for index in choice.unique().tolist():
            output[choice == index] = self.experts[index](assay[choice == index])
        return output


class TemplateLayerKept(nn.Module):
    warns = "layer is only the pattern"

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(self.layer, 2), nn.Linear(4, 3)

    def forward(self, dna, age):
        return self.head(self.encoder(dna).mean(1))
