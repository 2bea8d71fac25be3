"""The manual's examples run, its rule files load, its commands parse and its links resolve."""

import re
import shlex
from itertools import pairwise
from pathlib import Path

import pytest
import typer

from convswap.cli.main import app
from convswap.tuning.rules import load_rules
from tests.cases.repository import FENCE, ROOT, blocks

PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("CHANGELOG.md"), *ROOT.glob("docs/**/*.md")])
COMMAND = re.compile(
    r"(?:^|&&|;|\$|python -m)\s*(?:\w+=\S+ +)*(?:\S*/)?convswap ([^#|&;>\n]*)", re.M
)


def command_lines(page):
    script = "\n".join(blocks(page, "sh", "bash", "console")).replace("\\\n", " ")
    return [line.strip() for line in COMMAND.findall(script)]


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page, tmp_path, monkeypatch):
    """A page's examples share one namespace, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for number, code in enumerate(blocks(page, "python"), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec", dont_inherit=True), namespace)


@pytest.mark.parametrize("page", pages_with("toml"))
def test_rule_files_load(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "rules.toml").write_text(text, encoding="utf-8")
        assert load_rules(tmp_path / "rules.toml") != load_rules()


@pytest.mark.parametrize("line", sorted({line for page in PAGES for line in command_lines(page)}))
def test_command_lines_parse(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command, words = typer.main.get_command(app), shlex.split(line)
    while words and words[0] in getattr(command, "commands", ()):
        command = command.commands[words.pop(0)]
    for flag, value in pairwise(words):
        if flag in ("--weights", "--rules", "--classes", "--json", "--csv", "--plot"):
            Path(value).parent.mkdir(parents=True, exist_ok=True)
            Path(value).touch()
    if {"--help", "--version"} & set(words):
        words = [word for word in words if not word.startswith("--")]
        assert not words, f"{words} is not a command"
    else:
        assert not hasattr(command, "commands"), f"{line} names no command"
        assert not command.make_context("convswap", words).args


@pytest.mark.parametrize("name", ["optimize", "prune", "inspect", "export", "rules", "cache"])
def test_every_option_is_documented(name):
    text = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    for parameter in typer.main.get_command(app).commands[name].params:
        for flag in parameter.opts:
            assert not flag.startswith("-") or re.search(rf"[` ]{flag}[` \n]", text), flag


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    for target in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, target
