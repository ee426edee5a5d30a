"""The manual's snippets run, its links resolve, and it names everything public."""

import importlib
import json
import re
import runpy
from pathlib import Path

import pytest

import fusemlp as fm
from fusemlp import _io, sklearn
from fusemlp._io.container import FORMAT

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = ("torch", "onnxruntime", "skl2onnx")
# The keys within these are names of arguments, parameters or schedules.
OPEN_KEYS = ("parameters", "missed", "starts")


def is_importable(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return False


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(snippets, PAGES)], ids=lambda page: page.name)
def test_snippets_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {"__name__": "__main__"}
    for snippet in snippets(page):
        if all(map(is_importable, (x for x in OPTIONAL if x in snippet))):
            exec(compile(snippet, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]


def test_the_api_reference_has_everything_public_and_each_has_a_docstring():
    listed = re.findall(r"^::: (.*)", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)
    public = {f"{x.__name__}.{name}": getattr(x, name) for x in (fm, sklearn) for name in x.__all__}
    assert public.keys() - set(listed) == {"fusemlp.__version__"}
    members = [getattr(fm.MLP, name) for name in dir(fm.MLP) if not name.startswith("_")]
    assert [x for x in (*public.values(), *members) if not x.__doc__] == []


def keys_in(plain):
    if isinstance(plain, dict) and plain.get("type") not in fm.__all__:
        yield from plain
        yield from keys_in([x for key, x in plain.items() if key not in OPEN_KEYS])
    elif isinstance(plain, list):
        yield from (key for item in plain for key in keys_in(item))


def test_the_file_format_defines_every_key_and_tensor():
    page = (ROOT / "docs" / "file-format.md").read_text("utf-8")
    defined = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", page))))
    for path in (ROOT / "tests" / "fixtures" / f"format-{FORMAT}").rglob("*.safetensors"):
        document, arrays = _io.ModelFile.read(path)
        names = (re.sub(r"\d+|(left|right)(?=_)", "", x) for x in arrays)
        assert {*keys_in(document), *re.findall(r"\w+", " ".join(names))} - defined == set()


def test_the_tables_of_results_come_from_the_recorded_ones():
    report = runpy.run_path(ROOT / "bench" / "report.py")
    page, results = report["PAGE"].read_text("utf-8"), json.loads(report["RESULTS"].read_text())
    assert set(re.findall(r"<!-- table (\w+)", page)) == results.keys()
    assert report["up_to_date"](page, results) == page


def test_the_version_is_the_same_everywhere():
    assert f'version = "{fm.__version__}"' in (ROOT / "pyproject.toml").read_text()
    assert f"## {fm.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")
