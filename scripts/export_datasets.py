"""Write the three data sets that ship with the package, laid out as UCI's files are.

pip install scikit-learn rdata
apt-get download r-cran-mlbench && dpkg -x r-cran-mlbench_*.deb mlbench
python scripts/export_datasets.py mlbench/usr/lib/R/site-library/mlbench/data
"""

import argparse
from pathlib import Path

import rdata
from sklearn.datasets import load_iris

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "src/swarmfit/data/bundled"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mlbench", type=Path, help="the directory that holds Sonar.rda")
    mlbench = parser.parse_args().mlbench

    def read_r_frame(name: str):
        return rdata.read_rda(mlbench / f"{name}.rda", default_encoding="ascii")[name]

    iris = load_iris(as_frame=True)
    frames = {
        "iris": iris.data.assign(species=iris.target_names[iris.target]),
        "breast_cancer": read_r_frame("BreastCancer"),
        "sonar": read_r_frame("Sonar"),
    }
    for name, frame in frames.items():
        frame.to_csv(
            OUTPUT_DIRECTORY / f"{name}.csv",
            header=False,
            index=False,
            na_rep="?",
            lineterminator="\n",
        )


if __name__ == "__main__":
    main()
