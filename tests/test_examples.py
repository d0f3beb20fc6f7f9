"""The examples, where a user would run them."""

import pytest
from support import run_python


@pytest.mark.long
def test_the_demo_runs_in_a_project_with_its_own_models_folder(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "__init__.py").write_text("OWNER = 'the user'")
    code = """
        import runpy, models
        runpy.run_module("examples.demo", run_name="__main__")
        print(models.OWNER)
    """
    printed = run_python(code, cwd=tmp_path)
    assert printed.count("check passed") == 5
    assert printed.endswith("the user\n")
