from torch import Tensor, nn


class MotifFinder(nn.Module):
    """Slides `motifs` patterns along the window, and decides from the best match of each."""

    def __init__(self, out_features: int, motifs: int, width: int) -> None:
        super().__init__()
        self.scan = nn.Conv1d(4, motifs, width)
        self.decide = nn.Linear(motifs, out_features)  # One logit for each factor.

    def forward(self, window: Tensor) -> Tensor:
        matches = self.scan(window.transpose(1, 2))  # feedline gives [B, length, alphabet].
        return self.decide(matches.amax(dim=2).relu())
