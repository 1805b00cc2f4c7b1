"""The command that times divnorm."""

from pathlib import Path

from divnorm.cli.app import Flag, app


@app.command
def bench(*cases: str, out: Path | None = None, quick: Flag = False) -> None:
    """Time divnorm beside its rivals on this machine.

    Args:
        cases: Any of network, layer, user, depth, batches, memory, record, adapt, fit, inference, respond, images,
            graphs, kernels, shapes, functions, commands and gpu. By default all that this machine can run.
        out: A CSV file for the results.
        quick: Time fewer rounds, and leave out torch.compile and NUTS, which take minutes.
    """
    from divnorm._bench import run_benchmarks

    run_benchmarks(cases, quick=quick, out=out)
