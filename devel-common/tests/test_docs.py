"""The manual's links and paths lead somewhere, and its copies of the example Dags are true."""

import re

import pytest

from webhooks_devel.environment import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FOLDERS = {"core": "airflow-core", "testing": "airflow-core", "sdk": "task-sdk", "shared": "shared"}


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them, which numbers a heading that comes again."""
    text = prose(page)
    slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in re.findall(r"(?m)^#+ (.+)", text)]
    numbered = {f"{slug}-{n}" if (n := slugs[:i].count(slug)) else slug for i, slug in enumerate(slugs)}
    return numbered | set(re.findall(r'<a id="(.+?)">', text))


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if not resolves(link, page)] == []


@pytest.mark.parametrize(
    ("page", "dag_file"),
    [
        ("tutorials/previews.md", "environments.py"),
        ("tutorials/partitions.md", "load_partitions.py"),
        ("tutorials/approved-deployment.md", "approved_deploy.py"),
        ("loops.md", "3.4/review_loop.py"),
    ],
)
def test_a_page_shows_its_example_dag_as_the_tests_run_it(page, dag_file):
    [shown] = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs" / page).read_text())
    assert shown == (ROOT / "devel-common" / "dags" / dag_file).read_text()


def test_every_path_in_the_architecture_exists():
    def exists(path):
        folder = FOLDERS.get(path.partition("/")[0])
        return (ROOT / folder / "src" / "airflow_webhooks" / path if folder else ROOT / path).exists()

    paths = re.findall(r"`(\w[\w./-]*(?:/|\.py))`", prose(ROOT / "docs" / "architecture.md"))
    assert paths
    assert [path for path in paths if not exists(path)] == []
