"""Simulates `review` sessions from no labels, compares them with random labels, and prints Markdown tables."""

import sys
from collections import defaultdict

import numpy as np

from bench.photos.arguments import create_feature_extractor, create_parser
from bench.photos.datasets import list_junk_files, load_dataset
from bench.photos.simulated_user import Outcome, evaluate_answers, label_randomly, simulate_answers
from bench.photos.tables import Row, format_mean_rows
from sdm_fast.utils.labels import OUTLIER_LABEL_ID

POOL_FRACTION = 0.8  # of a dataset, drawn with the seed, so that the seeds give different sessions
ANSWER_COUNTS = (20, 40, 60, 80)
RANDOM_LABEL_COUNT = 150
RANDOM_TRIAL_COUNT = 2
JOB_DATASET = "clothing"
SKEWED_CLASS_SIZES = (250, 10, 10, 10)  # at most, in a pool of mostly one class
SKEWED_JUNK_COUNT = 6
MIN_MAJORITY_SIZE = 200  # A dataset without a class of this size gives no such pool.

Pool = tuple[np.ndarray, np.ndarray]  # features and class indices


def add_junk(pool: Pool, junk_features: np.ndarray) -> Pool:
    features, class_indices = pool
    junk_labels = np.full(len(junk_features), OUTLIER_LABEL_ID)
    return np.concatenate([features, junk_features]), np.concatenate([class_indices, junk_labels])


def sample_skewed_pool(pool: Pool, junk_features: np.ndarray, seed: int) -> Pool:
    """Return images of one large class, a few images of other classes, and some junk."""
    features, class_indices = pool
    generator = np.random.default_rng(seed)
    class_sizes = np.bincount(class_indices)
    majority_class = generator.choice(np.flatnonzero(class_sizes >= MIN_MAJORITY_SIZE))
    classes = [majority_class, *generator.permutation(np.delete(np.arange(len(class_sizes)), majority_class))]
    members = (generator.permutation(np.flatnonzero(class_indices == index)) for index in classes)
    indices = np.concatenate([shuffled[:size] for shuffled, size in zip(members, SKEWED_CLASS_SIZES)])
    return add_junk(
        (features[indices], class_indices[indices]), generator.permutation(junk_features)[:SKEWED_JUNK_COUNT]
    )


def evaluate_session(features: np.ndarray, class_indices: np.ndarray, seed: int) -> tuple[Row, Row]:
    """Return the fractions that are sorted right, and the quality of the last estimate of that fraction."""
    generator = np.random.default_rng(seed)
    pool = generator.permutation(len(features))[: round(POOL_FRACTION * len(features))]
    features, class_indices = features[pool], class_indices[pool]
    outcomes: dict[int, Outcome] = {}
    for answers in simulate_answers(features, class_indices):
        if answers.count in ANSWER_COUNTS:
            outcomes[answers.count] = evaluate_answers(features, class_indices, answers)
        if answers.count >= ANSWER_COUNTS[-1]:
            break
    random_outcomes = [
        evaluate_answers(features, class_indices, label_randomly(class_indices, RANDOM_LABEL_COUNT, generator))
        for _ in range(RANDOM_TRIAL_COUNT)
    ]
    accuracies = {f"{count} answers": outcome.open_set_accuracy for count, outcome in outcomes.items()}
    # The baseline gets the best threshold for its pool, which is chosen with the true classes.
    accuracies[f"{RANDOM_LABEL_COUNT} random labels"] = np.mean([outcome.best_accuracy for outcome in random_outcomes])
    last = outcomes[ANSWER_COUNTS[-1]]
    value, low, high = last.fit_result.open_set_accuracy or (np.nan,) * 3
    estimate = {"error": abs(value - last.open_set_accuracy), "coverage": float(low <= last.open_set_accuracy <= high)}
    return accuracies, estimate


def main() -> None:
    options = create_parser("python -m bench.photos.session", __doc__).parse_args()
    extract_features = create_feature_extractor(options)
    pools = {}
    for name in options.sets:
        dataset = load_dataset(options.data_directory, name)
        pools[name] = extract_features(dataset.files), dataset.class_indices
    junk_features = extract_features(list_junk_files(options.data_directory))
    if JOB_DATASET in pools:
        pools[f"{JOB_DATASET} and junk"] = add_junk(pools[JOB_DATASET], junk_features)
    titles = "Sorted right", f"The estimate after {ANSWER_COUNTS[-1]} answers"
    tables: dict[str, dict[str, list[Row]]] = {title: defaultdict(list) for title in titles}
    for name, pool in pools.items():
        for seed in options.seeds:
            print(f"{name}, seed {seed}", file=sys.stderr)
            sessions: dict[tuple[str, ...], Pool] = {("all", name): pool}
            if name in options.sets and np.bincount(pool[1]).max() >= MIN_MAJORITY_SIZE:
                sessions["mostly one class",] = sample_skewed_pool(pool, junk_features, seed)
            for row_names, session_pool in sessions.items():
                for title, row in zip(titles, evaluate_session(*session_pool, seed)):
                    for row_name in row_names:
                        tables[title][row_name].append(row)
    print("\n\n".join(format_mean_rows(title, rows) for title, rows in tables.items()))


if __name__ == "__main__":
    main()
