from programs import launch_two


def test_grpo_and_sharded_models_with_unequal_work(saved_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    launch_two("tests/two_ranks.py", saved_model, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("done-*")) == ["done-0", "done-1"]
