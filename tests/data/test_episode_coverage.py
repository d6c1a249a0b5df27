"""Evaluation episodes cover every class, except under a benchmark's protocol."""

import random
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grounding_zoo.configuration.schema import DatasetConfig
from grounding_zoo.data.episode_sampling import has_resampled_episodes
from grounding_zoo.data.episodes import EpisodeSampler
from grounding_zoo.data.evaluation_episodes import EvaluationEpisodes
from grounding_zoo.data.readers.classes import make_class_caption
from grounding_zoo.structures.sample import Region, Sample


def sample_split(classes_by_image, count, dataset="class_folders", seed=0):
    """Return the episodes, and the result of ``has_resampled_episodes``."""
    samples = [
        Sample(
            Path(f"{index}.jpg"), None, tuple(make_class_caption(Region((0, 0, 1, 1), label=n, area=1)) for n in names)
        )
        for index, names in enumerate(classes_by_image)
    ]
    config = DatasetConfig(name=dataset, readers=["any"], metrics=["any"], episodes=count, min_pixels=1)
    episodes = EvaluationEpisodes(EpisodeSampler(samples, config, "test"), seed).episodes
    return episodes, has_resampled_episodes(samples, config, "test", seed)


@pytest.mark.parametrize("dataset", ["class_folders", "pascal5i"])
def test_1000_episodes_cover_240_classes_evenly(dataset):
    episodes, is_resampled = sample_split([[f"class {index // 10}"] for index in range(2400)], 1000, dataset)
    assert Counter(Counter(episode.name for episode in episodes).values()) == {4: 200, 5: 40}
    assert len({episode.query for episode in episodes}) == 1000
    assert is_resampled


@pytest.mark.parametrize("dataset", ["pascal5i", "coco20i", "coco20i_2014"])
def test_benchmark_protocol_is_unchanged_and_reports_missing_classes(dataset, capsys):
    episodes, is_resampled = sample_split([["bus"]] * 5 + [["cat"]] * 5, 4, dataset)
    assert [episode.query for episode in episodes] == [0, 1, 2, 3]
    assert not is_resampled
    assert "left out 1 classes that have no episode: cat" in capsys.readouterr().err


@given(
    st.lists(st.lists(st.sampled_from("abcde"), min_size=1, unique=True), min_size=1, max_size=6),
    st.integers(1, 20),
    st.integers(0, 99),
)
def test_episodes_change_only_if_a_class_is_missing(images, count, seed):
    images = images * 2
    rng = random.Random(seed)
    pfenet_episodes = []
    for position in range(count):
        query = position % len(images)
        (name,) = rng.sample(images[query], 1)
        candidates = rng.sample([index for index, names in enumerate(images) if name in names], 2)
        pfenet_episodes.append((query, name, (next(index for index in candidates if index != query),), name))

    episodes, is_resampled = sample_split(images, count, seed=seed)
    classes = {name for names in images for name in names}
    assert {episode.name for episode in episodes} == classes
    assert len(episodes) == max(count, len(classes))
    assert is_resampled == (episodes != pfenet_episodes) == ({episode[1] for episode in pfenet_episodes} != classes)
    for query, name, (support,), _ in episodes:
        assert query != support and name in images[query] and name in images[support]
