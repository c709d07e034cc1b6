"""Export of every image's score under every detector, with its metadata."""

from collections.abc import Iterator

import pandas as pd

from oodscope.evaluation.image_columns import join_metadata
from oodscope.experiment import Pool, Workspace
from oodscope.experiment.plan import Plan


def iter_score_frames(workspace: Workspace) -> Iterator[pd.DataFrame]:
    """Yield the scores of each pool under each run, and then under each score file that belongs to no model."""
    Plan(pool.build_scoring_job() for pool in workspace.list_pools()).run()
    workspace.prepare_pool()  # Raises if the study has no pool.
    supported_labels = {label for run in workspace.list_runs() for label in run.detectors}
    score_file_by_label = {
        detector.label: workspace.get_shared_score_file_name(detector)
        for detector in workspace.study.detectors
        if detector.label in supported_labels
    }
    metadata_by_set = _join_pool_metadata(workspace)

    def build_frame(pool: Pool, score_file_name: str | None) -> pd.DataFrame:
        metadata = pd.concat([metadata_by_set[image_set.name] for image_set in pool.sets], ignore_index=True)
        return _build_score_frame(pool, score_file_name, score_file_by_label).join(metadata)

    for pool in workspace.list_pools():
        yield build_frame(pool, None)
    score_file_names = dict.fromkeys(name for name in score_file_by_label.values() if name)
    for score_file_name in score_file_names:
        for pool_name in workspace.list_pool_names():
            yield build_frame(workspace.prepare_pool(pool_name), score_file_name)


def _join_pool_metadata(workspace: Workspace) -> dict[str, pd.DataFrame]:
    """Return the metadata of each set that is in a pool, all with the same columns and dtypes."""
    image_sets = [workspace.sets[name] for name in ("id", *workspace.list_pool_names())]
    metadata = join_metadata(image_sets, workspace.list_runs()[0])
    metadata_by_set = {}
    first_row = 0
    for image_set in image_sets:
        metadata_by_set[image_set.name] = metadata.iloc[first_row : first_row + len(image_set)]
        first_row += len(image_set)
    return metadata_by_set


def _build_score_frame(
    pool: Pool, score_file_name: str | None, score_file_by_label: dict[str, str | None]
) -> pd.DataFrame:
    """Return one row per image of `pool`, with one score column per detector in `score_file_by_label`.

    Only the detectors that read `score_file_name` have values. If it is None, only the run's own detectors do.
    """
    run = pool.run
    index = pool.images.index
    seed = None if score_file_name else run.seed
    run_columns = pd.DataFrame({"model": score_file_name or run.name, "seed": seed, "pool": pool.name}, index)
    if any(score_file_by_label.values()):
        run_columns = run_columns.astype({"seed": "Int64"})
    image_columns = pool.images[["set", "row", "image", "label"]]
    scores = {
        label: pool.scores(detector)
        for label, detector in run.detectors.items()
        if score_file_by_label[label] == score_file_name
    }
    score_columns = pd.DataFrame(scores, index).reindex(columns=list(score_file_by_label))
    return pd.concat([run_columns, image_columns, score_columns], axis=1)
