"""Write DNA in which half of the sequences hold a motif: python generate.py sequences.csv"""

import csv
import random
import sys
from pathlib import Path

MOTIF = "TGACGTCATT"
COMPLEMENT = str.maketrans("ACGT", "TGCA")


def sequence(draws: random.Random, bound: bool) -> str:
    """50 to 70 letters. The motif lies anywhere, on either strand, with a wrong letter at times."""
    letters = draws.choices("ACGT", k=draws.randint(50, 70))
    if bound:
        motif = MOTIF if draws.random() < 0.5 else MOTIF.translate(COMPLEMENT)[::-1]
        start = draws.randrange(len(letters) - len(motif))
        for offset, letter in enumerate(motif):
            if draws.random() > 0.03:
                letters[start + offset] = letter
    return "".join(letters)


def main(path: Path) -> None:
    draws = random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["name", "chrom", "sequence", "bound"])
        for row in range(3000):
            bound = draws.random() < 0.5
            chrom = f"chr{draws.randint(1, 8)}"
            writer.writerow([f"site{row}", chrom, sequence(draws, bound), "yes" if bound else "no"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
