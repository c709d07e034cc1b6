"""Class names for a group of images, suggested by a pretrained backbone's own ImageNet classifier."""

import numpy as np

from oodscope.data import ImageSet
from oodscope.data.outputs import compute_softmax
from oodscope.experiment.providers.network import NetworkModel
from oodscope.experiment.run import Run
from oodscope.runtime.lazy_array import Array

MAX_SAMPLE_SIZE = 200
MAX_SUGGESTION_COUNT = 2
# A class is suggested only if it passes all three thresholds.
MIN_MEAN_PROBABILITY = 0.12
MIN_TOP_5_FRACTION = 0.6
MIN_PROBABILITY_RATIO_TO_TRAIN = 10


def suggest_class_names(run: Run, image_set: ImageSet, indices: Array) -> list[str]:
    """Return the ImageNet classes that are much more probable for `indices` of `image_set` than for `train`.

    The list is empty unless the model keeps the features of a pretrained timm backbone with an ImageNet classifier.
    """
    model = run.model
    if not isinstance(model, NetworkModel) or run.spec.is_user_trained or not run.spec.backbone.startswith("timm:"):
        return []
    if model.strategy.changes_features and not model.strategy.keeps_frozen_features:
        return []  # The pretrained classifier does not apply to fine-tuned features.
    from timm.data import ImageNetInfo, infer_imagenet_subset

    classifier = model.encoder.backbone.classifier
    if classifier is None:
        return []
    imagenet_subset = infer_imagenet_subset({"num_classes": classifier.out_features})
    if not imagenet_subset:
        return []
    weight = classifier.weight.detach().cpu().numpy()
    bias = classifier.bias.detach().cpu().numpy()

    def predict_probabilities(source_set: ImageSet, image_indices: Array) -> Array:
        features = run.get_outputs(source_set).backbone_features[image_indices]
        return compute_softmax(features @ weight.T + bias)

    train_set = run.sets["train"]
    train_mean = predict_probabilities(train_set, train_set.sample_indices(MAX_SAMPLE_SIZE)).mean(axis=0)
    probabilities = predict_probabilities(image_set, indices[:MAX_SAMPLE_SIZE])
    group_mean = probabilities.mean(axis=0)
    is_in_top_5 = probabilities >= np.partition(probabilities, -5, axis=1)[:, [-5]]
    confident_classes = np.flatnonzero(
        (group_mean >= MIN_MEAN_PROBABILITY)
        & (is_in_top_5.mean(axis=0) >= MIN_TOP_5_FRACTION)
        & (group_mean >= MIN_PROBABILITY_RATIO_TO_TRAIN * train_mean)
    )
    ranked_classes = confident_classes[np.argsort(-group_mean[confident_classes])].tolist()

    imagenet_info = ImageNetInfo(imagenet_subset)
    # A description is a comma-separated list of synonyms.
    names = [imagenet_info.index_to_description(class_index).partition(",")[0] for class_index in ranked_classes]
    return list(dict.fromkeys(names))[:MAX_SUGGESTION_COUNT]
