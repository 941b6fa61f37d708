"""The docs' snippets and the examples run, the links and the reference are whole, and the tables are current."""

import inspect
import re

import pytest
from oracle import ROOT, have, needs, run_python

import tensorbridge as bridge

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
EVERYTHING = needs("torch", "jax", "tensorflow", "sklearn")
PUBLIC_MODULES = [bridge, bridge.backends, bridge.testing, bridge.bench]

RUN_PAGES = """
    import contextlib, io, pathlib, re, sys
    SNIPPET = r'(?ms)^```python\\n(.*?)^```(?:\\n\\n```text title="Output"\\n(.*?)^```)?'
    for page in map(pathlib.Path, sys.argv[1:]):
        text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
        for block in re.finditer(SNIPPET, text):
            line = text.count("\\n", 0, block.start(1))
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile("\\n" * line + block[1], str(page), "exec"), names)
            assert block[2] in (None, printed.getvalue()), f"{page}:{line} prints:\\n{printed.getvalue()}"
"""


@pytest.mark.once
@EVERYTHING
def test_snippets(tmp_path):
    """Each page is one program, and prints what it shows. They share a process only to import the frameworks once."""
    run_python(RUN_PAGES, arguments=PAGES, cwd=tmp_path)


@pytest.mark.once
def test_a_wrong_output_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text('```python\nprint(1)\n```\n\n```text title="Output"\n2\n```\n')
    assert "page.md:1 prints" in run_python(RUN_PAGES, arguments=[page], status=1).stderr


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.once
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.is_file(), f"there is no {path}"
        if anchor and not anchor.startswith("tensorbridge."):  # the site's build checks those of the reference
            assert anchor in anchors(target), f"{target.name} has no #{anchor}"


@pytest.mark.once
def test_every_option_is_in_the_manuals_table():
    section = (ROOT / "docs/converting.md").read_text(encoding="utf-8").partition("## Options")[2].partition("\n## ")[0]
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", section)) == set(inspect.signature(bridge.to_numpy).parameters) - {"x"}


@pytest.mark.once
def test_the_architecture_names_types_and_files_that_exist():
    page, package = (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), ROOT / "src/tensorbridge"
    source = "".join(path.read_text(encoding="utf-8") for path in package.rglob("*.py"))
    types = re.findall(r"(?m)^\| `([A-Z]\w+)`", page)
    assert types and [name for name in types if not re.search(rf"(?m)^class {name}\b", source)] == []
    files = set(re.findall(r"`(_\w+/[\w/]+\.py)`", page))
    assert files and [path for path in files if not (package / path).is_file()] == []


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    run_python(arguments=["-m", "mkdocs", "build", "--strict", "-f", ROOT / "mkdocs.yml", "--site-dir", folder])
    return {page.name: page.read_text(encoding="utf-8") for page in folder.rglob("*.html")}


def public_objects():
    """Each by its path, with the methods and properties of the classes."""
    for module in PUBLIC_MODULES:
        for name in set(module.__all__) - {"__version__"}:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path, value
            for member, inner in vars(value).items() if inspect.isclass(value) else ():
                if not member.startswith("_") and (inspect.isfunction(inner) or type(inner) in (property, classmethod)):
                    yield f"{path}.{member}", inner


@pytest.mark.once
@needs("mkdocs")
def test_every_public_name_is_in_the_reference(site):
    entries = {
        path for html in site.values() for path in re.findall(r'<h\d id="([\w.]+)" class="doc doc-heading', html)
    }
    paths = {}
    for path, value in public_objects():
        paths.setdefault(id(value), []).append(path)  # one entry is enough for what two modules export
    assert len(paths) > len(bridge.__all__)
    missing = sorted(same[0] for same in paths.values() if entries.isdisjoint(same))
    assert not missing, f"give these a docstring, and an entry in docs/api.md: {missing}"


@pytest.mark.once
def test_every_public_name_has_a_docstring():
    def is_documented(value):
        return value.__doc__ and not value.__doc__.startswith(f"{getattr(value, '__name__', '')}(")  # a dataclass's

    bare = sorted(path for path, value in public_objects() if not is_documented(value))
    assert not bare, f"these have no docstring: {bare}"


@pytest.mark.once
@needs("mkdocs")
def test_the_site_loads_nothing_from_another_host(site):
    for name, html in site.items():
        assert re.findall(r"<(?:link|script|img|iframe)\b[^>]*(?:href|src)=\"(?:https?:)?//[^>]*>", html) == [], name


@pytest.mark.skipif(not (have("mxnet") or have("cupy")), reason="needs one of the two full environments")
def test_the_sharing_tables_are_current():
    run_python(arguments=[ROOT / "scripts/sharing_tables.py", "--check"])


@pytest.mark.once
@EVERYTHING
@pytest.mark.parametrize(
    ("example", "words"),
    [
        ("prefetch_digits", "the same with and without"),
        ("replay_buffer", "walks straight to the reward"),
        ("round_trip", "matches plain NumPy"),
        ("scipy_for_all", "tensorflow out"),
        ("torch_model_jax_loss", "through JAX"),
    ],
)
def test_examples(example, words):
    assert words in run_python(arguments=[ROOT / f"examples/{example}.py"]).stdout


@pytest.mark.once
@EVERYTHING
def test_watch_names_the_stall_and_deferred_removes_it():
    command = ["-m", "tensorbridge", "watch", "--fail-on-sync", ROOT / "examples/training_loop.py", "--steps", "40"]
    stalled, smooth = run_python(arguments=command, status=3), run_python(arguments=[*command, "--deferred"])
    assert "losses.append(float(loss))" in stalled.stderr and "0 implicit syncs" in smooth.stderr
    assert stalled.stdout.splitlines()[0] == smooth.stdout.splitlines()[0]
