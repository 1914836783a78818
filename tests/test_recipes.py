"""Each recipe of the manual runs by itself. Those that need a framework are skipped without it."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text(encoding="utf-8")
RECIPES = {
    section.partition("\n")[0]: "\n".join(re.findall(r"```python\n(.*?)```", section, re.S))
    for section in re.split(r"^## ", PAGE, flags=re.M)[1:]
}


def framework(code):
    return next((x for x in ("tensorflow", "torch") if f"import {x}" in code), "jax")


@pytest.mark.parametrize("title", RECIPES, ids=lambda x: f"{framework(RECIPES[x])}: {x}")
def test_a_recipe(title, tmp_path, monkeypatch):
    code = RECIPES[title]
    pytest.importorskip(framework(code))
    assert "assert" in code
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.py").write_text(code, encoding="utf-8")
    exec(compile(code, str(tmp_path / "recipe.py"), "exec"), {"__name__": "recipe"})
