"""The results that the typicality paper and the KNN Distance paper report."""

import pandas as pd

# Keshtmand, Santos-Rodriguez and Lawry (2024): AUROC with CIFAR-100 as ID, the mean of 8 seeds.
TYPICALITY_PAPER_AUROCS = pd.DataFrame(
    [
        [0.720, 0.697, 0.731, 0.460, 0.739, 0.747, 0.755],
        [0.533, 0.567, 0.651, 0.422, 0.583, 0.625, 0.770],
        [0.752, 0.774, 0.780, 0.512, 0.774, 0.790, 0.779],
    ],
    index=["cifar10", "mnist", "tiny-imagenet"],
    columns=["MSP", "ODIN", "MD", "1D T CE", "KNN+", "SSD+", "1D T"],
)
# The AUROC of "1D T" (typicality) on each OOD set, with Tiny ImageNet as ID.
TYPICALITY_PAPER_TINY_IMAGENET_AUROCS = {"cifar10": 0.526, "cifar100": 0.513, "mnist": 0.989}
# Neighbour purity at K = 10 on each OOD set, as (ID-OOD %, OOD-OOD %).
TYPICALITY_PAPER_PURITY = {"mnist": (2.13, 99.24), "fashion": (6.10, 89.91)}

# Kuan and Mueller (2022) evaluate these (ID, OOD) pairs and detectors, at K = 10.
KNN_PAPER_PAIRS = [
    ("cifar10", "cifar100"),
    ("cifar100", "cifar10"),
    ("mnist", "roman"),
    ("roman", "mnist"),
    ("mnist", "fashion"),
    ("fashion", "mnist"),
]
KNN_PAPER_DETECTORS = [
    "msp",
    "entropy",
    "mahalanobis",
    "rmd",
    "isolation-forest",
    "knn-distance",
    "knn-distpred",
    "knn-prediction",
]
# The AUROCs of each backbone, with one row per pair and one column per detector.
KNN_PAPER_AUROCS = {
    "ResNet-50": [
        [0.9268, 0.9318, 0.8698, 0.9315, 0.6385, 0.9390, 0.9388, 0.9311],
        [0.7864, 0.8001, 0.6988, 0.8344, 0.6120, 0.8041, 0.8052, 0.8036],
        [0.9843, 0.9884, 1.0000, 0.9981, 0.9559, 1.0000, 1.0000, 0.9896],
        [0.8750, 0.9239, 0.9999, 0.9994, 0.7446, 1.0000, 1.0000, 0.9110],
        [0.9826, 0.9865, 0.9999, 0.9952, 0.6717, 0.9997, 0.9997, 0.9882],
        [0.7369, 0.7400, 0.9965, 0.9941, 0.8903, 0.9450, 0.9457, 0.7676],
    ],
    "Swin": [
        [0.9689, 0.9690, 0.9895, 0.9851, 0.9245, 0.9917, 0.9916, 0.9700],
        [0.9470, 0.9558, 0.9128, 0.9485, 0.5907, 0.9571, 0.9570, 0.9549],
        [0.9924, 0.9946, 0.9997, 0.9952, 0.9914, 0.9989, 0.9989, 0.9952],
        [0.9090, 0.9299, 0.9953, 0.8753, 0.7521, 0.9957, 0.9958, 0.9362],
        [0.9945, 0.9956, 0.9998, 0.9970, 0.9853, 0.9997, 0.9997, 0.9964],
        [0.9137, 0.9377, 0.9982, 0.9944, 0.9734, 0.9945, 0.9944, 0.9434],
    ],
}
# The ID test accuracy on each dataset, as (ResNet-50, Swin).
KNN_PAPER_ACCURACIES = {
    "cifar100": (0.8288, 0.9286),
    "cifar10": (0.9665, 0.9887),
    "mnist": (0.9890, 0.9914),
    "fashion": (0.9424, 0.9489),
    "roman": (0.7686, 0.7967),
}
