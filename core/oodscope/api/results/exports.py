"""The methods of `Results` that export scores, provenance and guards."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

import pandas as pd

from oodscope import deploy
from oodscope.api.results.base import ResultsBase
from oodscope.audit.flags import FlagRule
from oodscope.cache.files import open_atomic
from oodscope.detectors import Detector
from oodscope.display.formats import to_csv
from oodscope.evaluation.reporting.export import iter_score_frames
from oodscope.evaluation.reporting.provenance import build_provenance_record, render_bibtex
from oodscope.runtime.errors import InvalidInputError


class ExportMethods(ResultsBase):
    """Exports for other programs."""

    def record(self, model: str | None = None) -> dict[str, Any]:
        """Collect the provenance of the metrics, which `oodscope table --record` writes.

        Args:
            model: The model's name. Default: every model.

        Returns:
            The package versions, numeric precision, file hashes and tuned parameters, as JSON values.

        Raises:
            InvalidInputError: If the study has no such model.
        """
        return build_provenance_record(self.workspace, model)

    def bibtex(self, model: str | None = None) -> str:
        """Cite the detectors in `table`.

        Args:
            model: The model's name. Default: every model.

        Returns:
            A BibTeX entry for each detector's paper.

        Raises:
            InvalidInputError: If the study has no such model.
        """
        detectors_by_label: dict[str, Detector] = {}
        for model_name in [model] if model else self.models:
            detectors_by_label |= self.model_run(model_name).detectors
        return render_bibtex(detectors_by_label.values())

    def scores(self) -> pd.DataFrame:
        """Score every image with every detector.

        Returns:
            One row per model, seed, pool and image, and one column per detector. Higher means more likely OOD.
            The sets' metadata columns come last.
        """
        self._report_leaks()
        return pd.concat(iter_score_frames(self.workspace), ignore_index=True)

    def export(self, file: str | Path) -> None:
        """Write `scores` to a file, as `oodscope export` does.

        Args:
            file: The output path, which ends in `.csv` or `.parquet`.

        Raises:
            InvalidInputError: If `file` has another suffix, or is one of the study's inputs.
            StorageError: If `file` cannot be written.
        """
        with self.open_output_file(file, ".csv", ".parquet") as output:
            if Path(file).suffix.lower() == ".parquet":
                self.scores().to_parquet(output, index=False)
                return
            self._report_leaks()
            for frame_index, frame in enumerate(iter_score_frames(self.workspace)):
                output.write(to_csv(frame, header=frame_index == 0).encode())

    def open_output_file(self, file: str | Path, *suffixes: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file for an atomic write, unless it is one of the study's inputs.

        Args:
            file: The output path.
            *suffixes: The allowed suffixes, in lower case, such as `".csv"`.

        Returns:
            A context manager that yields a binary file, which replaces `file` only if the block succeeds.

        Raises:
            InvalidInputError: If `file` has another suffix, or is one of the study's inputs.
        """
        path = Path(file).expanduser()
        if path.suffix.lower() not in suffixes:
            raise InvalidInputError(f"{path} must end in {' or '.join(suffixes)}.")
        if path.exists():
            input_paths = self.workspace.iter_input_files()
            if path.resolve() in (other.resolve() for other in input_paths if other.suffix == path.suffix):
                raise InvalidInputError(
                    f"{path} is one of the study's inputs, and was not overwritten. Choose another name."
                )
        return open_atomic(path)

    def save_guard(
        self,
        folder: str | Path,
        model: str | None = None,
        seed: int | None = None,
        detector: str | Detector | None = None,
        false_alarm_rate: float | None = None,
    ) -> deploy.Guard:
        """Save a fitted and calibrated detector for `load_guard`, as `oodscope guard` does.

        Args:
            folder: The output directory, which must be new.
            model: The model's name. Default: the first model.
            seed: One of the model's seeds. Default: the first.
            detector: A detector that is not transductive. Default: `fused`.
            false_alarm_rate: The fraction of ID images that may be flagged. Default: 0.05.

        Returns:
            The saved guard.

        Raises:
            InvalidInputError: If a name is unknown, if the rate is not between 0 and 1, if `folder` is not empty, or
                if the detector or model cannot score single images.
            StorageError: If `folder` cannot be written.
        """
        output_directory = Path(folder).expanduser()
        rule = FlagRule.from_rates(false_alarm_rate, None)
        if isinstance(detector, str):
            detector = self.study.parse_detector_label(detector)
        deploy.validate_guard_request(output_directory, self.workspace.get_model(model), detector)
        run = self.model_run(model, seed)
        self._report_leaks()
        return deploy.save_guard(run, run.get_detector(detector), rule, output_directory)
