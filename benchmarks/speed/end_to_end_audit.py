"""Time a whole `oodscope audit` process from an empty cache, against a timm loop followed by cleanlab.

The baseline runs the same backbone at the same image size, in float32.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.support.command_line import create_parser
from benchmarks.support.processes import measure_python

# With this first argument, the script runs only the baseline. Imports are local, so that it does not load oodscope.
BASELINE_FLAG = "--baseline"


def run_baseline(train_directory: Path, audit_directory: Path, backbone: str, image_size: int) -> None:
    """Embed both directories with timm, and print cleanlab's ranking of the images in `audit_directory`."""
    import timm
    import torch
    from cleanlab.outlier import OutOfDistribution
    from PIL import Image

    network = timm.create_model(backbone, pretrained=True, num_classes=0, img_size=image_size).eval()
    data_config = timm.data.resolve_model_data_config(network) | {"input_size": image_size}
    transform = timm.data.create_transform(**data_config)

    def read_batch(paths: list[Path]) -> torch.Tensor:
        return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])

    @torch.inference_mode()
    def embed_directory(directory: Path) -> torch.Tensor:
        dataset: Any = sorted(path for path in directory.rglob("*") if path.is_file())
        loader = torch.utils.data.DataLoader(dataset, batch_size=32, collate_fn=read_batch)
        return torch.cat([network(batch) for batch in loader])

    detector = OutOfDistribution()
    detector.fit(features=embed_directory(train_directory).numpy(), verbose=False)
    scores = detector.score(features=embed_directory(audit_directory).numpy())
    print(scores.argsort())


def main() -> None:
    """Print the time, speed-up and peak memory of both implementations in each round."""
    from oodscope.models.spec import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE

    parser = create_parser(__doc__)
    parser.add_argument("train_directory", type=Path, help="the training photos, with one subdirectory per class")
    parser.add_argument("audit_directory", type=Path, help="the photos to audit")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    train_directory = str(options.train_directory.resolve())
    audit_directory = str(options.audit_directory.resolve())
    study_text = f"[data]\ntrain = {json.dumps(train_directory)}\naudit.incoming = {json.dumps(audit_directory)}"
    backbone = DEFAULT_BACKBONE.removeprefix("timm:")
    baseline_arguments = [BASELINE_FLAG, train_directory, audit_directory, backbone, str(DEFAULT_IMAGE_SIZE)]

    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            (directory / "study.toml").write_text(study_text)
            audit = measure_python("-m", "oodscope", "audit", "study.toml", cwd=directory)
            baseline = measure_python("-m", "benchmarks.speed.end_to_end_audit", *baseline_arguments, cwd=directory)
        for name, measurement in (("oodscope", audit), ("timm and cleanlab", baseline)):
            speedup = baseline.seconds / measurement.seconds
            print(f"{name}: {measurement.seconds:.1f} s, {speedup:.2f}×, {measurement.peak_memory_gb:.2f} GB")


if __name__ == "__main__":
    if sys.argv[1:2] == [BASELINE_FLAG]:
        run_baseline(Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4], int(sys.argv[5]))
    else:
        main()
