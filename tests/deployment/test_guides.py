"""The guides and the advice name only commands, flags and files that exist."""

import argparse
import ast
import re
import shlex
import subprocess
import textwrap
from pathlib import Path

import pytest
import yaml

from relax.cli.main import COMMANDS as NAMES
from relax.cli.main import main
from relax.config.reference import reference
from relax.logs.causes import CAUSES

ROOT = Path(__file__).parents[2]
FOLDERS = "relax|scripts|skills|docker|tests|benchmarks|configs"
SKILLS = sorted(ROOT.glob("skills/*/SKILL.md"))
PAGES = [*SKILLS, *sorted(ROOT.glob("docs/*.md")), ROOT / "README.md", ROOT / "AGENTS.md"]
COMMANDS = sorted(
    {
        command
        for page in PAGES
        for block in re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL)
        for command in re.findall(r"(?:^ *|\| )(relax .*)", block, re.MULTILINE)
    }
)

OUR_SCRIPT = "scripts/training/text/run-smollm2-135M-cpu.sh"


class Parsed(BaseException):
    pass


@pytest.mark.parametrize("skill", SKILLS, ids=lambda path: path.parent.name)
def test_front_matter(skill):
    header = yaml.safe_load(skill.read_text().split("---\n")[1])
    assert header["name"] == skill.parent.name
    assert 0 < len(header["description"]) <= 1024


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_paths_exist(page):
    paths = re.findall(rf"(?<![\w/.])(?:{FOLDERS})/[\w./-]*\w", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_parse(command, monkeypatch):
    parse, left_over = argparse.ArgumentParser.parse_known_args, []

    def stop_once_parsed(parser, *arguments, **options):
        parsed = parse(parser, *arguments, **options)
        # These take their own options first, and hand the rest to a parser of the settings.
        if parser.prog in ("relax check", "relax rehearse", "relax rlhf") and "--lr" not in parser.format_help():
            return parsed
        left_over.extend(parsed[1])
        raise Parsed

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", stop_once_parsed)
    words = shlex.split(command.removesuffix("\\").partition(" > ")[0], comments=True)[1:]
    words = [OUR_SCRIPT if word == "my-run-script.sh" else word for word in words]
    if words == ["check"]:  # It parses nothing. tests/cli/test_check.py runs it.
        return
    with pytest.raises(Parsed):
        main(words)
    assert left_over == []


@pytest.mark.parametrize("command", [*NAMES, "cluster up", "data convert"])
def test_help_has_an_example_that_parses(command, capsys, monkeypatch):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    examples = re.findall(rf"relax {command}\b.*?(?= [&|>#]|\n)", capsys.readouterr().out.partition("example:")[2])
    assert examples
    for example in examples:
        with monkeypatch.context() as patch:
            test_commands_parse(example.strip(), patch)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_code_blocks_are_well_formed(page):
    for language, code in re.findall(r"(?s)```(bash|python|yaml)\n(.*?)```", page.read_text()):
        if language == "bash":
            assert subprocess.run(["bash", "-n"], input=code, text=True).returncode == 0
        else:
            assert (ast.parse if language == "python" else yaml.safe_load)(textwrap.dedent(code))


def test_training_flags_in_advice_and_skills_exist(capsys):
    for command in ("train", "explain"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
    known = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    named = set(re.findall(r"--[a-z-]+", " ".join(cause.advice for cause in CAUSES.values())))
    named |= {flag for skill in SKILLS for flag in re.findall(r"`(--[a-z-]+)`", skill.read_text())}
    assert {flag for flag in named - known if not flag.startswith("--sglang-")} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_settings_reference_is_current():
    assert (ROOT / "docs/settings.md").read_text() == reference()


def test_the_manual_lists_every_cause():
    assert all(f"`{name}`" in (ROOT / "docs/logs.md").read_text() for name in CAUSES)
