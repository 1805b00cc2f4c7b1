"""Runs the surveys that are named on the command line, as in `python -m benchmarks kernels --quick`."""

import argparse
from pathlib import Path

from benchmarks import ablation, calls, images, shapes
from divnorm._bench.timing import Benchmark, run_and_report

SURVEYS: dict[str, Benchmark] = {
    "kernels": ablation.kernel_families,
    "shapes": shapes.untuned_shapes,
    "batches": calls.batch_making,
    "functions": calls.functions,
    "commands": calls.commands,
    "respond": images.patch_responses,
    "images": images.whole_images,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description="Run timing surveys of divnorm.")
    parser.add_argument("surveys", nargs="+", choices=SURVEYS)
    parser.add_argument("--quick", action="store_true", help="time fewer rounds, and leave out the largest inputs")
    parser.add_argument("--out", type=Path, help="a CSV file for the results")
    arguments = parser.parse_args()
    run_and_report([SURVEYS[name] for name in arguments.surveys], quick=arguments.quick, out=arguments.out)
