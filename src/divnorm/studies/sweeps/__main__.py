"""A worker of a local sweep."""

from divnorm.runs.sweeps.local import serve
from divnorm.studies.sweeps.cell import train_and_score

if __name__ == "__main__":
    serve(train_and_score)
