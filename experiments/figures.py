"""Where experiments put their pictures."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure


def options(description, *, data=False):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for figures")
    if data:
        parser.add_argument("--data", type=Path, required=True, help="see docs/results.md")
    return parser.parse_args()


def panels(count):
    return Figure(figsize=(4.6 * count, 3.5), layout="constrained").subplots(1, count)


def save(axes, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    axes[0].figure.savefig(path, dpi=90)
    print(f"Saved {path}")
