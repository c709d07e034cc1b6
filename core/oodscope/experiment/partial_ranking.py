"""Subsampled copies of a study, which rank the first audit images while the rest are being embedded.

They embed only images that the full study also needs, so they add little work.
"""

from collections.abc import Iterator
from dataclasses import replace

from oodscope.config.schema import Study
from oodscope.data import SetSpec
from oodscope.experiment.providers.network import NetworkModel
from oodscope.experiment.run import Run
from oodscope.experiment.workspace import Workspace

ID_IMAGE_LIMITS = {"train": 300, "id": 100}
# The limit on each audit set, in successive partial studies.
AUDIT_IMAGE_LIMITS = (100, 400, 1600, 6400)
# With fewer images left to embed, the full study is ready soon enough.
MIN_PENDING_IMAGE_COUNT = 1000
PROBE_STEP_COUNT = 200


def iter_partial_studies(workspace: Workspace) -> Iterator[Study]:
    """Yield partial studies of increasing size, if the study has audit sets and its first model is frozen."""
    study = workspace.study
    model = workspace.get_model()
    audit_names = workspace.list_pool_names("audit")
    if not (audit_names and study.has_train and isinstance(model, NetworkModel) and model.spec.is_frozen):
        return
    pending_count = sum(
        workspace.store.count_missing_rows(model.embeddings_key, image_set.digests)
        for image_set in workspace.input_sets.values()
    )
    if pending_count < MIN_PENDING_IMAGE_COUNT:
        return

    probe_settings = {"fit": "probe", "seeds": (0,), "classes": None, "max_steps": PROBE_STEP_COUNT}
    model_spec = model.spec.model_copy(update=probe_settings if model.strategy.is_trainable else {})
    study_without_sets = Study(
        directory=study.directory,
        sets={},
        models={model.name: model_spec},
        detectors=[Run.default_audit_detector],
        use_exact_search=study.use_exact_search,
        pixel_range=workspace.input_sets["train"].pixel_range,
        saved_directory=workspace.store.root / "early",
        path=study.path,
        name=study.name,
        memory=study.memory,
    )
    for audit_limit in AUDIT_IMAGE_LIMITS:
        limits = ID_IMAGE_LIMITS | dict.fromkeys(audit_names, audit_limit)
        sets = {
            name: (role, _apply_limit(spec, limits[name]))
            for name, (role, spec) in study.sets.items()
            if name in limits
        }
        yield replace(study_without_sets, sets=sets)
        if all(len(workspace.input_sets[name]) <= audit_limit for name in audit_names):
            return


def _apply_limit(spec: SetSpec, limit: int) -> SetSpec:
    """Return `spec` with `limit`. An existing `spec.limit` is kept, because another would select different images."""
    return spec if spec.limit else spec.model_copy(update={"limit": limit})
