"""The manual's examples run, its links resolve, and its generated page is current.

A Python block that starts with a comment such as ``# name.py`` is saved under that name. Commands that need a user's
own data, or that do not end, are only parsed. Training is limited to two steps.
"""

import re
import shlex
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest
import typer

import grounding_zoo
from grounding_zoo import catalog, cli
from grounding_zoo.manual import reference
from grounding_zoo.registry import REGISTRIES
from tests.helpers import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
ALL_PAGES = [*REPOSITORY.glob("*.md"), *PAGES[1:], *REPOSITORY.glob("projects/*/README.md")]
SHORT_RUN_OPTIONS = {"train": ["--max-iters", "2"], "ablate": ["--max-iters", "2"]}


def list_code_blocks(page):
    """Return each code block's language and text, and whether it is runnable."""
    matches = re.findall(r"(<!-- not run -->\n)?```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return [(language, text, not mark) for mark, language, text in matches]


def list_commands(script):
    lines = (shlex.split(line.partition("||")[0], comments=True) for line in script.replace("\\\n", " ").splitlines())
    return [arguments[1:] for arguments in lines if arguments and Path(arguments[0]).name == "gzoo"]


@pytest.fixture
def quickstart_directory(shapes, scene, gzoo):
    """Run ``make quickstart``, and create the user files that the examples name."""
    shutil.copytree(shapes, "data/shapes")
    shutil.copytree(shapes, "my_data")
    Path("photos").mkdir()
    for name in (
        "photo.jpg",
        "photos/a.jpg",
        "photos/b.jpg",
        *re.findall(r"\$\(SCENE\)(\S+)", (REPOSITORY / "Makefile").read_text()),
    ):
        shutil.copy(scene, name if "photo" in name else f"data/shapes/train2014/COCO_train2014_0000000042{name}")
    Path("my_neck.py").write_text(list_code_blocks(REPOSITORY / "docs/components.md")[0][1])
    recipe = subprocess.run(["make", "-n", "-C", REPOSITORY, "quickstart"], capture_output=True, text=True, check=True)
    for arguments in list_commands(recipe.stdout)[1:]:  # the first is also the README's
        gzoo(*arguments, *SHORT_RUN_OPTIONS.get(arguments[0], ()))
    assert len(list(Path("work_dirs/quickstart/predictions").iterdir())) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(block[2] for block in list_code_blocks(page))], ids=lambda page: page.name
)
def test_manual_examples_run(page, quickstart_directory, gzoo, monkeypatch):
    if page.name == "README.md":  # its examples name a photograph in the clone
        Path("grounding_zoo").symlink_to(REPOSITORY / "grounding_zoo")
    for registry in REGISTRIES:  # unregister the examples' components afterward
        registry.import_from_location()
        monkeypatch.setattr(registry, "_module_dict", dict(registry.module_dict))
    monkeypatch.setattr(grounding_zoo, "ablate", partial(grounding_zoo.ablate, max_iters=2), raising=False)
    for language, text, _ in filter(lambda block: block[2], list_code_blocks(page)):
        if language == "sh":
            for arguments in list_commands(text.replace("--seeds 3", "--seeds 1")):
                if arguments[0] != "demo" and not any("/path/to" in argument for argument in arguments):
                    gzoo(*arguments, *SHORT_RUN_OPTIONS.get(arguments[0], ()))
        elif name := re.match(r"# (\w+\.py)\n", text):
            Path(name[1]).write_text(text)
            if "register_module" not in text:
                exec(text, {})
        else:
            exec(text.replace("seeds=3", "seeds=1"), names := {})
            if "onnxruntime" in text:
                (expected,) = grounding_zoo.Inferencer("work_dirs/quickstart")("photo.jpg", "the red circle")
                assert names["boxes"][0].clip(0, names["image"].size * 2) == pytest.approx(expected.box, abs=0.5)


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_manual_commands_parse_and_links_resolve(page):
    for arguments in (
        arguments
        for language, text, _ in list_code_blocks(page)
        if language == "sh"
        for arguments in list_commands(text)
    ):
        command, rest = typer.main.get_command(cli.app), cli._expand_repeated_options(arguments)
        while hasattr(command, "commands"):
            command = command.commands[rest.pop(0)]
        command.make_context("gzoo", rest)
        assert {
            argument for argument in arguments if re.fullmatch(r"[a-z-]+_(r\d+|tiny)_\w+", argument)
        } <= catalog.list_config_files().keys()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE) if anchor else ()
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]


def test_component_reference_is_current():
    assert (REPOSITORY / "docs/reference.md").read_text(encoding="utf-8") == reference.render_page() + "\n"
