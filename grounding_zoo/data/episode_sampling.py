"""Sampling of evaluation episodes, so that every class is evaluated."""

import random
from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice

from grounding_zoo.configuration.schema import DatasetConfig
from grounding_zoo.data.episodes import ClassIndex, Episode
from grounding_zoo.data.readers.coco_tasks import get_coco_classes
from grounding_zoo.data.readers.pascal5i import CLASSES as VOC_CLASSES
from grounding_zoo.structures.sample import Sample


def sample_episodes(index: ClassIndex, count: int, rng: random.Random) -> list[Episode]:
    """Sample episodes by PFENet's protocol, which takes the queries in order, and cover any class that it misses.

    Args:
        index: The split's classes.
        count: The number of episodes. It is raised to the number of classes if that is needed to cover them.
        rng: The source of randomness.
    """
    episodes = _sample_by_query(index, count, rng)
    if not _needs_resampling(index, episodes):
        return episodes
    if count >= sum(map(bool, index.classes)):  # every query is evaluated, and only its class was left to chance
        _assign_missing_classes(index, episodes, rng)
    return _sample_by_class(index, count, rng) if find_missing_classes(index, episodes) else episodes


def has_resampled_episodes(samples: Sequence[Sample], config: DatasetConfig, split: str, seed: int) -> bool:
    """Return whether a split's evaluation episodes differ from PFENet's protocol. No file is read, nothing printed.

    Args:
        samples: The result of ``DataSource.read`` for ``split``, from a ``ClassReader``.
        config: The dataset's config.
        split: The evaluated split.
        seed: The config's ``seed``.
    """
    if isinstance(config.episodes, str):
        return False
    index = ClassIndex(samples, config, split)
    return _needs_resampling(index, _sample_by_query(index, config.episodes, random.Random(seed)))


def find_missing_classes(index: ClassIndex, episodes: Sequence[Episode]) -> list[str]:
    """Return the classes of ``index`` that have no episode, sorted."""
    return sorted(index.pools.keys() - {episode.name for episode in episodes})


def _needs_resampling(index: ClassIndex, episodes: Sequence[Episode]) -> bool:
    return bool(find_missing_classes(index, episodes)) and not _is_benchmark(index)


def _is_benchmark(index: ClassIndex) -> bool:
    """Return whether the classes are a benchmark's. ``dataset.name`` may also just select a custom dataset's format."""
    if index.config.name == "pascal5i":
        return index.pools.keys() <= set(VOC_CLASSES)
    return index.config.name in ("coco20i", "coco20i_2014") and index.pools.keys() <= set(get_coco_classes().values())


def _sample_by_query(index: ClassIndex, count: int, rng: random.Random) -> list[Episode]:
    queries = cycle([query for query, classes in enumerate(index.classes) if classes])
    return [index.sample_query_episodes(query, 1, rng)[0] for query in islice(queries, count)]


def _assign_missing_classes(index: ClassIndex, episodes: list[Episode], rng: random.Random) -> None:
    """Give each missing class an episode whose query contains it, and whose class has other episodes."""
    episode_counts = Counter(episode.name for episode in episodes)
    for name in find_missing_classes(index, episodes):
        for position, episode in enumerate(episodes):
            if name in index.classes[episode.query] and episode_counts[episode.name] > 1:
                episode_counts[episode.name] -= 1
                episodes[position] = Episode(episode.query, name, index.sample_supports(name, episode.query, rng), name)
                break


def _sample_by_class(index: ClassIndex, count: int, rng: random.Random) -> list[Episode]:
    """Sample the classes round-robin. A class repeats a query only after it has used all of them."""
    queries: dict[str, list[int]] = {name: [] for name in sorted(index.pools)}
    for query, classes in enumerate(index.classes):
        for name in classes:
            queries[name].append(query)
    query_cycles = {name: cycle(rng.sample(indices, len(indices))) for name, indices in queries.items()}
    episodes = []
    for name in islice(cycle(queries), max(count, len(queries))):
        query = next(query_cycles[name])
        episodes.append(Episode(query, name, index.sample_supports(name, query, rng), name))
    return episodes
