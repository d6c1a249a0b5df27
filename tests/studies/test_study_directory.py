"""A study locks its directory, and replaces only an earlier study's files."""

from pathlib import Path

import pytest

from grounding_zoo.studies.directory import claim_study_directory
from grounding_zoo.studies.results import StudyResult
from grounding_zoo.studies.runner import write_report
from grounding_zoo.studies.schema import Study
from tests.studies.helpers import CONFIG


@pytest.mark.parametrize("command", [("ablate", CONFIG), ("reproduce", "lgfpn")])
def test_concurrent_study_is_rejected(gzoo, command):
    with claim_study_directory(Path("study")):
        assert "Another study or training is using study" in gzoo.expect_error(*command, "--work-dir", "study")


@pytest.mark.parametrize(
    "name", ["study.json", "results.csv", "table.md", "table.tex", "scores.png", "curves.png", "fingerprints.json"]
)
def test_unrelated_file_is_not_replaced(gzoo, name):
    path = Path("study", name)
    path.parent.mkdir()
    path.write_text('{"owner": "user"}')
    assert f"{path} was not written by a study" in gzoo.expect_error("ablate", CONFIG, "--work-dir", "study")
    assert list(path.parent.iterdir()) == [path] and path.read_text() == '{"owner": "user"}'


def test_study_file_is_not_replaced(gzoo):
    content = f'{{"config": "{CONFIG}"}}'
    Path("study.json").write_text(content)
    assert "study.json was not written by a study" in gzoo.expect_error("ablate", "study.json", "--work-dir", ".")
    assert Path("study.json").read_text() == content


def test_earlier_report_is_replaced():
    for title in ("first", "second"):
        with claim_study_directory(Path("study")):
            write_report(StudyResult(Study(config=CONFIG, title=title), Path("study"), []))
    assert Path("study/table.md").read_text().startswith("### second")
