"""Each detector's formula as a direct float64 implementation that shares no code with the library."""

import numpy as np
from scipy.special import logsumexp, softmax, xlogy
from sklearn.ensemble import IsolationForest


def normalize_rows(vectors):
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def compute_covariance(vectors):
    return np.atleast_2d(np.cov(vectors.T, bias=True))


def compute_class_means(vectors, labels):
    """Return one row per distinct label, in sorted order."""
    return np.array([vectors[labels == label].mean(axis=0) for label in np.unique(labels)])


def compute_precision(vectors):
    return np.linalg.pinv(compute_covariance(vectors), rcond=1e-10, hermitian=True)


def fit_class_gaussians(train_features, labels, dimensions=128):
    """Return the PCA axes, and one tuple per class.

    A tuple holds the class mean, the covariance's eigenvalues and eigenvectors, and the mean and standard deviation of
    the squared Mahalanobis distance along each eigenvector.
    """
    unit_features = normalize_rows(train_features)
    variances, components = np.linalg.eigh(compute_covariance(unit_features))
    min_variance = 1e-6 * variances.max()
    component_indices = [index for index in np.argsort(-variances) if variances[index] > min_variance]
    axes = components[:, component_indices[:dimensions]]
    projected = unit_features @ axes
    residuals = [row - projected[labels == label].mean(axis=0) for row, label in zip(projected, labels, strict=True)]
    shared_covariance = compute_covariance(np.array(residuals))
    gaussians = []
    for label in np.unique(labels):
        class_features = projected[labels == label]
        shrinkage = max(0, 1 - len(class_features) / (3 * axes.shape[1]))
        mean = class_features.mean(axis=0)
        covariance = (1 - shrinkage) * compute_covariance(class_features) + shrinkage * shared_covariance
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        is_degenerate = eigenvalues < min_variance
        eigenvalues = np.maximum(eigenvalues, min_variance)
        distances = ((class_features - mean) @ eigenvectors) ** 2 / eigenvalues
        distance_mean = (1 - shrinkage) * distances.mean(axis=0) + shrinkage
        distance_std = (1 - shrinkage) * distances.std(axis=0) + shrinkage * 2**0.5
        distance_mean[is_degenerate] = 1
        distance_std[is_degenerate] = 2**0.5
        gaussians.append((mean, eigenvalues, eigenvectors, distance_mean, distance_std))
    return axes, gaussians


def whiten_layers(train, queries, weights, labels, ridge):
    """Return the whitened training features, query features, class means and within-class covariance."""
    train_blocks = []
    query_blocks = []
    for name, weight in weights.items():
        train_layer = normalize_rows(train.layers[name].astype(float))
        query_layer = normalize_rows(queries.layers[name].astype(float))
        center = train_layer.mean(axis=0)
        scale = weight / np.sqrt(train_layer.var(axis=0).sum())
        train_blocks.append((train_layer - center) * scale)
        query_blocks.append((query_layer - center) * scale)
    train_features = np.hstack(train_blocks)
    query_features = np.hstack(query_blocks)
    class_means = compute_class_means(train_features, labels)
    covariance = compute_covariance(train_features - class_means[labels])
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    whitening = eigenvectors / np.sqrt(eigenvalues + ridge * eigenvalues.mean())
    whitened_covariance = whitening.T @ covariance @ whitening
    return train_features @ whitening, query_features @ whitening, class_means @ whitening, whitened_covariance


def find_pool_neighbors(features, query_index, count):
    distances = [
        (1 - normalize_rows(features[query_index]) @ normalize_rows(other), index)
        for index, other in enumerate(features)
        if index != query_index
    ]
    return [index for _, index in sorted(distances)[:count]]


def compute_patch_knn_scores(train, pool):
    """Return the scores for a memory bank of all training patches, with patch grids of side 2 and 4."""

    def stack_unit_patches(outputs, grid_index):
        return normalize_rows(np.array([outputs.patches(index)[grid_index] for index in range(len(outputs))], float))

    upsampling_matrices = [np.array([[1, 0], [0.75, 0.25], [0.25, 0.75], [0, 1]]), np.eye(4)]
    anomaly_maps = np.zeros((len(pool), 4, 4))
    for grid_index, upsampling in enumerate(upsampling_matrices):
        train_patches = stack_unit_patches(train, grid_index)
        bank = train_patches.reshape(-1, train_patches.shape[3])
        covariance = compute_covariance(bank)
        ridge = 0.1 * np.trace(covariance) / len(covariance)
        precision = np.linalg.inv(covariance + ridge * np.eye(len(covariance)))
        for index, patches in enumerate(stack_unit_patches(pool, grid_index)):
            differences = patches[:, :, None] - bank
            squared_distances = ((differences @ precision) * differences).sum(axis=3)
            nearest_distances = np.sqrt(squared_distances.min(axis=2) / np.trace(precision @ covariance))
            anomaly_maps[index] += upsampling @ nearest_distances @ upsampling.T / 2
    return np.sort(anomaly_maps.reshape(len(pool), -1))[:, -3:].mean(axis=1)


def _compute_appearance_ratios(train, pool):
    """Return each pool image's 10-NN distance in pixel statistics, relative to the training set's 95th percentile."""
    mean = train.layers["pixels"].mean(axis=0)
    std = np.maximum(train.layers["pixels"].std(axis=0), 0.02)
    train_statistics = (train.layers["pixels"] - mean) / std
    pool_statistics = (pool.layers["pixels"] - mean) / std

    def sort_distances(statistics):
        return np.sort(np.linalg.norm(train_statistics - statistics, axis=1))

    train_distances = [sort_distances(row)[1:11].mean() for row in train_statistics]
    pool_distances = [sort_distances(row)[:10].mean() for row in pool_statistics]
    return np.array(pool_distances) / np.quantile(train_distances, 0.95)


def compute_reference_scores(train, pool, k=10, dimensions=128):
    """Return the scores of `pool` by detector name, for every detector that does not run the network."""
    train_features = train.features.astype(float)
    train_unit = normalize_rows(train_features)
    train_mean = train_features.mean(axis=0)
    train_logits = train.logits.astype(float)
    train_probabilities = softmax(train_logits, axis=1)
    train_predictions = train_probabilities.argmax(axis=1)
    train_joint = normalize_rows(np.hstack([train_features, train_probabilities]))
    pool_features = pool.features.astype(float)
    weight, bias = train.head_weight, train.head_bias

    _, labels = np.unique(train.labels, return_inverse=True)
    class_means = compute_class_means(train_features, labels)
    class_precision = compute_precision(train_features - class_means[labels])
    unit_class_means = compute_class_means(train_unit, labels)
    unit_class_precision = compute_precision(train_unit - unit_class_means[labels])
    background_precision = compute_precision(train_features)
    axes, gaussians = fit_class_gaussians(train_features, labels, dimensions)
    templates = compute_class_means(train_probabilities, train_predictions)
    appearance_ratios = _compute_appearance_ratios(train, pool)

    vim_origin = -np.linalg.pinv(weight) @ bias
    _, vim_eigenvectors = np.linalg.eigh((train_features - vim_origin).T @ (train_features - vim_origin))
    vim_axes = vim_eigenvectors[:, -(train_features.shape[1] // 2) :]

    def compute_vim_residual(features):
        centered = features - vim_origin
        return np.linalg.norm(centered - centered @ vim_axes @ vim_axes.T, axis=-1)

    vim_alpha = train_logits.max(axis=1).mean() / compute_vim_residual(train_features).mean()

    def compute_axis_distances(features, gaussian):
        mean, eigenvalues, eigenvectors, _, _ = gaussian
        return ((normalize_rows(features) @ axes - mean) @ eigenvectors) ** 2 / eigenvalues

    def compute_z_scores(features, gaussian):
        _, _, _, distance_mean, distance_std = gaussian
        return (compute_axis_distances(features, gaussian) - distance_mean) / distance_std

    def score_image(index):
        features = pool_features[index]
        unit = normalize_rows(features)
        logits = pool.logits[index].astype(float)
        probabilities = softmax(logits)
        prediction = logits.argmax()

        cosine_distances = 1 - train_unit @ unit
        neighbor_indices = np.argsort(cosine_distances)[:k]
        knn_distance = cosine_distances[neighbor_indices].mean()
        neighbor_probabilities = train_probabilities[neighbor_indices].mean(axis=0)
        joint_distances = 1 - train_joint @ normalize_rows(np.r_[features, probabilities])
        guided_similarities = train_unit @ unit * logsumexp(train_logits, axis=1)

        mahalanobis = min((features - mean) @ class_precision @ (features - mean) for mean in class_means)
        neighborhood = pool_features[[index, *find_pool_neighbors(pool_features, index, k - 1)]]
        class_z_scores = [compute_z_scores(neighborhood, gaussian) for gaussian in gaussians]

        pruned = np.where(features >= np.sort(features)[round(0.65 * len(features))], features, 0)
        scale = np.exp(features.sum() / pruned.sum())
        boundary_distances = [
            (logits[prediction] - logits[other]) / np.linalg.norm(weight[prediction] - weight[other])
            for other in range(len(logits))
            if other != prediction
        ]
        return {
            "msp": 1 - probabilities.max(),
            "entropy": -xlogy(probabilities, probabilities).sum(),
            "mahalanobis": mahalanobis,
            "mahalanobis-plus": min((unit - mean) @ unit_class_precision @ (unit - mean) for mean in unit_class_means),
            "rmd": mahalanobis - (features - train_mean) @ background_precision @ (features - train_mean),
            "knn-distance": knn_distance,
            "knn-distpred": np.sort(joint_distances)[:k].mean(),
            "knn-prediction": -(probabilities * np.log(np.maximum(neighbor_probabilities, 1e-12))).sum(),
            "knn-plus": np.sort(np.linalg.norm(train_unit - unit, axis=1))[k - 1],
            "ssd-plus": min(compute_axis_distances(features, gaussian).sum() for gaussian in gaussians),
            "typicality": min((z_scores**2).sum() for z_scores in class_z_scores),
            "typicality-mean": min((z_scores.mean(axis=0) ** 2).sum() for z_scores in class_z_scores),
            "energy": -logsumexp(logits),
            "max-logit": -logits.max(),
            "gen": np.mean(probabilities**0.1 * (1 - probabilities) ** 0.1),
            "kl-matching": min(xlogy(probabilities, probabilities / template).sum() for template in templates),
            "react": -logsumexp(weight @ np.minimum(features, np.percentile(train_features, 90)) + bias),
            "ash": -logsumexp(weight @ (pruned * scale) + bias),
            "scale": -logsumexp(weight @ (features * scale) + bias),
            "vim": vim_alpha * compute_vim_residual(features) - logsumexp(logits),
            "nnguide": -logsumexp(logits) * np.sort(guided_similarities)[-k:].mean(),
            "fdbd": -np.mean(boundary_distances) / np.linalg.norm(features - train_mean),
            "knn-combined": knn_distance + 0.5 * max(0, np.log(appearance_ratios[index])),
        }

    image_scores = [score_image(index) for index in range(len(pool))]
    scores_by_detector = {name: np.array([scores[name] for scores in image_scores]) for name in image_scores[0]}
    forest = IsolationForest(n_estimators=100, random_state=0).fit(train.features)
    return scores_by_detector | {
        "isolation-forest": -forest.score_samples(pool.features),
        "patch-knn": compute_patch_knn_scores(train, pool),
    }
