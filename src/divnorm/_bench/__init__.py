"""`divnorm bench`: divnorm beside its rivals, in one run and at equal precision."""

import platform
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch

from divnorm._bench import ablation, fits, gpu, images, inference, lab, layers, networks, shapes, survey
from divnorm._bench.timing import Result
from divnorm.errors import RunError
from divnorm.store.files import write_atomically

CASES = {
    "network": networks.training_steps,
    "depth": networks.every_layer_steps,
    "layer": layers.layer_alone,
    "user": layers.user_mechanism,
    "batches": networks.batch_making,
    "memory": networks.peak_memory,
    "record": lab.recording,
    "adapt": lab.adapted_resnet,
    "fit": fits.delayed_normalization,
    "inference": inference.posteriors,
    "respond": inference.responses,
    "images": images.whole_images,
    "graphs": images.graphs,
    "kernels": ablation.families,
    "shapes": shapes.untuned,
    "functions": survey.functions,
    "commands": survey.commands,
    "gpu": gpu.on_gpu,
}


def run_benchmarks(cases: Sequence[str] = (), *, quick: bool = False, out: Path | None = None) -> pd.DataFrame:
    """Print each comparison as it finishes, and return them all. A ratio is a contender's figure over ours."""
    if unknown := [case for case in cases if case not in CASES]:
        raise RunError(f"There is no benchmark called {unknown[0]!r}. Choose from {', '.join(CASES)}.")
    if out is not None and out.is_dir():
        out = out / "bench.csv"
    if not cases and not torch.cuda.is_available():
        print("Leaving out gpu, since torch sees no NVIDIA GPU.")
        cases = [case for case in CASES if case != "gpu"]
    elif not cases:
        cases = list(CASES)
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {platform.machine()} with {capability}")

    rows = []
    for case in cases:
        for results in CASES[case](3 if quick else 7, not quick):
            print(f"\n{results[0].case}")
            for result in results:
                rows.append((*result, result.value / results[0].value))
                print(
                    f"  {result.contender:<26}{result.value:>12,.2f} {result.unit:<4}{rows[-1][-1]:>10.3g}x",
                    flush=True,
                )
    table = pd.DataFrame(rows, columns=[*Result._fields, "ratio"])
    if out is not None:
        write_atomically(out, table.to_csv(index=False))
    return table
