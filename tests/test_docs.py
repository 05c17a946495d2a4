"""The commands and Python examples of the manual run, and print what it shows."""

import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

import hta_replay as hr
from hta_replay.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "sample_traces/README.md", *sorted(ROOT.glob("docs/*.md"))]
SYNTHETIC = ROOT / "sample_traces/synthetic_ddp"
EXAMPLE = re.compile(
    r"^```python\n(?P<python>(?s:.*?))^```"
    r"|^    \$ hta-replay (?P<shown>.*)\n(?P<output>(?:    .*\n|\n)*)"
    r"|^(?:    )(?:.* && )?hta-replay (?P<command>.*)",
    re.MULTILINE,
)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def words(text):
    return " ".join(text.split())


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """A clone's samples, and the files that the pages take a reader to have."""
    for name in "sample_traces", "docs":
        (tmp_path / name).symlink_to(ROOT / name)
    for name in "baseline", "candidate", "bucket/traces":
        shutil.copytree(SYNTHETIC, tmp_path / name)
    shutil.copy(ROOT / "tests/engine/ns3/incast_8.txt", tmp_path / "flows.txt")
    shutil.copy(ROOT / "tests/engine/ns3/shipped.conf", tmp_path / "SimAI.conf")
    flows = "flow_id,src,dst,size_bytes\n0,0,8,1048576\n1,1,8,1048576\n"
    (tmp_path / "flows.csv").write_text(flows)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@each_page
def test_examples_run(page, readers_folder, run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    names = {"hr": hr}
    for example in EXAMPLE.finditer(page.read_text().replace("\\\n", "")):
        if code := example["python"]:
            if "import torch" not in code or find_spec("torch"):
                exec(code, names)
            continue
        # tests/archive runs these two against a real cluster and S3 server.
        line = re.sub(r"--scheduler \S+", "", example["shown"] or example["command"])
        line = line.replace("s3://", f"file://{readers_folder}/")
        status, printed, errors = run(*shlex.split(line, comments=True))
        assert status == 0, (line, errors)
        for shown in (example["output"] or "").splitlines():
            assert words(shown).removesuffix("...") in words(printed), line


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_manual_names_every_page_command_function_and_limit():
    readme, commands, python = (
        (ROOT / name).read_text() for name in ("README.md", "docs/commands.md", "docs/python.md")
    )
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []
    names = [command.callback.__name__ for command in app.registered_commands]
    assert [name for name in names if f"[`{name}`]" not in commands] == []
    assert [name for name in hr.__all__ if not re.search(rf"`{name}\b", python)] == []

    def limits(files):
        return {name for f in files for name in re.findall(r"HTA_REPLAY_MAX_\w+", f.read_text())}

    assert limits(ROOT.glob("hta_replay/**/*.py")) == limits(PAGES)
