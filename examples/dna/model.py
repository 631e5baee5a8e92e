from torch import Tensor, nn


class MotifFinder(nn.Module):
    """Slides `motifs` patterns along the sequence, and decides from the best match of each."""

    def __init__(self, out_features: int, motifs: int, length: int) -> None:
        super().__init__()
        self.scan = nn.Conv1d(4, motifs, length)
        self.decide = nn.Linear(motifs, out_features)

    def forward(self, sequence: Tensor) -> Tensor:
        matches = self.scan(sequence.transpose(1, 2))  # feedline gives [B, length, alphabet].
        return self.decide(matches.amax(dim=2).relu())
