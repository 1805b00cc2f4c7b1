"""`python -m divnorm.sweeps` is the worker process that a local sweep starts. Users do not run it themselves."""

from divnorm.sweeps.local import serve

if __name__ == "__main__":
    serve()
