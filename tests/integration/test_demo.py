import json

import pytest


@pytest.mark.smoke
def test_the_demo_measures_the_due_shares_and_leaves_nothing(new_cluster, tmp_path_factory):
    idle = new_cluster(up=False)
    temporary = tmp_path_factory.mktemp("t")
    marks = {"TMPDIR": str(temporary), "DEMO_UNDER_TEST": str(temporary)}
    result = idle.prorata("demo", "--json", **marks)
    assert result.returncode == 0, result.stderr
    everyone, without_ads = (act["measured"] for act in json.loads(result.stdout))
    assert everyone == pytest.approx({"eng/ads": 0.5, "eng/build": 0.25, "sales": 0.25}, abs=0.05)
    assert without_ads == pytest.approx({"eng/ads": 0, "eng/build": 0.75, "sales": 0.25}, abs=0.05)
    assert not list(temporary.iterdir())
    assert not idle.home.path.exists()
