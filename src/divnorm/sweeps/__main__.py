"""A worker of a local sweep."""

from divnorm.sweeps.cell import train_and_score
from divnorm.sweeps.local import serve

if __name__ == "__main__":
    serve(train_and_score)
