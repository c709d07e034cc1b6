"""A study of precomputed features with metadata, two models and tied scores, and its table according to pandas."""

import numpy as np
import pandas as pd

from support.factories import SPECIAL_CHARACTER_NAMES, write_study

CAMERAS = ["camera 1", "camera 2", "<i>camera</i> 3", "=2+2"]
# The OOD images of this camera resemble ID images.
BAD_CAMERA = CAMERAS[2]
DETECTOR = "knn-distance"
SECOND_DETECTOR = "msp"
ID_COUNT = 400


def write_explorer_study(directory):
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 2, (len(SPECIAL_CHARACTER_NAMES), 8))
    for set_name, count in (("train", 300), ("id", ID_COUNT), ("far", 300), ("incoming", 120)):
        class_indices = np.arange(count) % len(centers)
        cameras = rng.choice(CAMERAS, count)
        is_outlier = (set_name == "far") & (cameras != BAD_CAMERA)
        features = centers[class_indices] + rng.normal(size=(count, 8)) * np.where(is_outlier, 2.2, 0.8)[:, None]
        features[-10:] = features[:10]
        class_names = ["novel a", "novel b"] * 2 if set_name == "far" else SPECIAL_CHARACTER_NAMES
        columns = {"labels": np.array(class_names)[class_indices], "camera": cameras}
        logits = (features @ centers.T / 10)[:, np.argsort(SPECIAL_CHARACTER_NAMES)]
        np.savez(directory / f"a-{set_name}.npz", features=features, logits=logits, **columns)
        np.savez(directory / f"b-{set_name}.npz", features=features[:, 3:], logits=logits, **columns)
    sets = 'train = "a-train.npz"\nid = "a-id.npz"\nood.far = "a-far.npz"\naudit.incoming = "a-incoming.npz"'
    models = '[models.a]\noutputs = "a-{set}.npz"\n[models.b]\noutputs = "b-{set}.npz"'
    return write_study(directory, sets, f'{models}\n[detectors]\nuse = ["{DETECTOR}", "{SECOND_DETECTOR}"]')


def read_export(results, path, pool_name="far"):
    """Export the scores to `path`, and return model a's rows of `pool_name`, with `is_ood` and `is_flagged`."""
    results.export(path)
    export = pd.read_parquet(path).query("model == 'a' and pool == @pool_name").reset_index(drop=True)
    return export.assign(is_ood=export["set"] != "id", is_flagged=flag_rows(export, DETECTOR))


def flag_rows(export, detector, true_negative_rate=0.95):
    id_scores = export.loc[export["set"] == "id", detector]
    return export[detector] > np.quantile(id_scores, true_negative_rate, method="inverted_cdf")
