"""Draws the two pictures in docs/images."""

from pathlib import Path

from tensorbridge import bench

if __name__ == "__main__":
    folder = Path(__file__).parent.parent / "docs/images"
    folder.mkdir(exist_ok=True)
    results = bench.run(sizes=["1KiB", "16KiB", "256KiB", "4MiB", "64MiB"])
    results.plot_sizes(folder / "sizes.png")
    results.plot_pairs(folder / "pairs.png")
