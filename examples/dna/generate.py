"""Write a small genome, and a BED file of sites at which three factors bind or do not.

python generate.py FOLDER
"""

import random
import sys
from pathlib import Path
from textwrap import fill

# Each factor's motif, and how far it lies from a site's middle. A short window misses the last.
FACTORS = {
    "tf_near": ("TGACGTCATT", range(-20, -10)),
    "tf_middle": ("GGGAATTTCC", range(10)),
    "tf_far": ("CACGTGGCTA", range(40, 60)),
}
SITES, SPACING = 400, 200
COMPLEMENT = str.maketrans("ACGT", "TGCA")


def reverse_complement(letters: str) -> str:
    return letters.translate(COMPLEMENT)[::-1]


def site(draws: random.Random) -> tuple[str, list[str]]:
    """Return the letters around a site, and its labels. A dot is a label that was not measured."""
    letters, labels = draws.choices("ACGT", k=SPACING), []
    for motif, offsets in FACTORS.values():
        if is_bound := draws.random() < 0.4:
            start = SPACING // 2 + draws.choice(offsets)
            letters[start : start + len(motif)] = draws.choice([motif, reverse_complement(motif)])
        labels.append("." if draws.random() < 0.1 else str(int(is_bound)))
    return "".join(letters), labels


def main(folder: Path) -> None:
    draws = random.Random(0)
    with (folder / "genome.fa").open("w") as genome, (folder / "sites.bed").open("w") as bed:
        print("#chrom", "start", "end", "name", "score", "strand", *FACTORS, sep="\t", file=bed)
        for chrom in (f"chr{number}" for number in range(1, 9)):
            print(f">{chrom}", file=genome)
            parts = []
            for number in range(SITES):
                (letters, labels), strand = site(draws), draws.choice("+-")
                parts.append(letters if strand == "+" else reverse_complement(letters))
                middle = number * SPACING + SPACING // 2
                place = chrom, middle - 10, middle + 10, f"{chrom}_site{number}", 0, strand
                print(*place, *labels, sep="\t", file=bed)
            print(fill("".join(parts), 60), file=genome)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
