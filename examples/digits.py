"""Write scikit-learn's 1,797 handwritten digits as a table: python examples/digits.py FILE

The images are by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import sys
from pathlib import Path

import polars as pl
from sklearn.datasets import load_digits


def main(path: Path) -> None:
    digits = load_digits()
    table = pl.DataFrame(digits.data, schema=digits.feature_names).with_columns(digit=digits.target)
    path.parent.mkdir(parents=True, exist_ok=True)
    table.write_csv(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
