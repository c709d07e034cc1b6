"""Agreement with pytorch-ood, on small logits and full-rank features."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from pytorch_ood import detector as pytorch_ood
from scipy.stats import spearmanr
from torch.nn.functional import normalize

from oodscope import open_study, score
from support.factories import concatenate_outputs, make_blob_outputs

TRAIN, ID_OUTPUTS, OOD_OUTPUTS = make_blob_outputs(class_sizes=(200, 200, 200), feature_dim=20)
POOL = concatenate_outputs(ID_OUTPUTS, OOD_OUTPUTS)
FEATURES = torch.tensor(TRAIN.features)
LABELS = torch.tensor(TRAIN.labels)
QUERIES = torch.tensor(POOL.features)
HEAD = torch.nn.Linear(20, 3).requires_grad_(False)
HEAD.load_state_dict({"weight": torch.tensor(TRAIN.head_weight), "bias": torch.tensor(TRAIN.head_bias)})


def to_feature_maps(features):
    return features[:, :, None, None]


def classify_maps(feature_maps):
    return HEAD(feature_maps.flatten(1))


PYTORCH_OOD_SCORERS = {
    "msp": lambda: 1 + pytorch_ood.MaxSoftmax(HEAD)(QUERIES),
    "entropy": lambda: pytorch_ood.Entropy(HEAD)(QUERIES),
    "energy": lambda: pytorch_ood.EnergyBased(HEAD)(QUERIES),
    "max-logit": lambda: pytorch_ood.MaxLogit(HEAD)(QUERIES),
    "gen": lambda: pytorch_ood.GEN(HEAD)(QUERIES),
    "kl-matching": lambda: (
        pytorch_ood.KLMatching(None).fit_logits(HEAD(FEATURES), LABELS).predict_logits(HEAD(QUERIES))
    ),
    "react": lambda: pytorch_ood.ReAct(to_feature_maps, classify_maps).fit_feature_maps(
        to_feature_maps(FEATURES), LABELS
    )(QUERIES),
    "ash": lambda: pytorch_ood.ASH(to_feature_maps, classify_maps)(QUERIES),
    "scale": lambda: pytorch_ood.SCALE(to_feature_maps, classify_maps)(QUERIES),
    "vim": lambda: (
        pytorch_ood.ViM(None, 10, HEAD.weight, HEAD.bias).fit_features(FEATURES, LABELS).predict_features(QUERIES)
    ),
    "nnguide": lambda: pytorch_ood.NNGuide(None, HEAD).fit_features(FEATURES, LABELS).predict_features(QUERIES),
    "fdbd": lambda: pytorch_ood.fDBD(None, HEAD).fit_features(FEATURES).predict_features(QUERIES),
    "knn-plus": lambda: (
        pytorch_ood.KNN(None, k=10).fit_features(normalize(FEATURES), LABELS).predict_features(normalize(QUERIES))
    ),
}


@pytest.mark.parametrize("name", PYTORCH_OOD_SCORERS)
def test_scores_match_pytorch_ood(name):
    tolerance = 5e-3 if name == "vim" else 1e-4  # pytorch-ood computes ViM's eigenvectors in float32
    expected = PYTORCH_OOD_SCORERS[name]().numpy().ravel()
    assert_allclose(score(name, TRAIN, POOL), expected, rtol=1e-3, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "detector_class"), [("mahalanobis", pytorch_ood.Mahalanobis), ("rmd", pytorch_ood.RMD)]
)
def test_gaussian_score_ranks_match_pytorch_ood(name, detector_class):
    expected = detector_class(None).fit_features(FEATURES, LABELS).predict_features(QUERIES)
    assert spearmanr(score(name, TRAIN, POOL), expected.numpy()).statistic > 0.999


def test_odin_matches_pytorch_ood_and_float64_formula(trained_study):
    pool = open_study(trained_study).pool("novel")
    model = pool.run.model
    module = copy.deepcopy(model.get_network(0).trainable_module).cpu().double()
    network = torch.nn.Sequential(module.body, module.standardize, module.linear)
    read_pixels = model.encoder.build_pixel_reader(pool.target_set)
    pixels = read_pixels(np.arange(len(pool.target_set)))
    images = torch.tensor(pixels).permute(0, 3, 1, 2).double() / 255

    def compute_scores(inputs):
        return 1 - (network(inputs) / 1000).softmax(dim=1).max(dim=1).values

    unperturbed_scores = compute_scores(images.requires_grad_())
    (gradient,) = torch.autograd.grad(unperturbed_scores.sum(), images)
    formula_images = images - 0.0014 * gradient.sign()
    pytorch_ood_images = pytorch_ood.odin_preprocessing(network, images.detach(), eps=0.0014, temperature=1000)
    _, scores = pool.split(pool.scores("odin"))
    # The perturbation changes a score only in its fifth digit, so the changes are compared.
    actual_changes = scores - unperturbed_scores.detach().numpy()
    for perturbed_images in (formula_images, pytorch_ood_images):
        expected_changes = compute_scores(perturbed_images) - unperturbed_scores
        assert_allclose(actual_changes, expected_changes.detach().numpy(), rtol=0.02)
