"""A sweep's percentiles, saved formats and output paths."""

import json

import pytest
from pytest import approx

from batchscope_client import ClientError
from batchscope_loadtest.sweep.results import load_sweep_run, save_json
from batchscope_loadtest.sweep.stats import LatencyPercentiles
from batchscope_loadtest.utils.output_files import SweepFiles, validate_report_path
from support.sweeps import SWEEP_FORMAT_1_PATH, SWEEP_FORMAT_2_PATH


def test_percentiles_require_enough_samples():
    empty = LatencyPercentiles.from_seconds([])
    assert empty == LatencyPercentiles(samples=0, p50=None, p90=None, p99=None)
    ten_samples = LatencyPercentiles.from_seconds([0.001] * 10)
    assert ten_samples == LatencyPercentiles(samples=10, p50=1, p90=approx(1), p99=None)
    assert LatencyPercentiles.from_seconds([ms / 1000 for ms in range(101)]).p99 == approx(99)


def test_results_saved_in_format_1_load(tmp_path):
    old = json.loads(SWEEP_FORMAT_1_PATH.read_text())
    run = load_sweep_run(SWEEP_FORMAT_1_PATH)
    path = tmp_path / "new.json"
    save_json(run, path)
    new = json.loads(path.read_text())
    assert load_sweep_run(path) == run
    assert new["capacity"].items() >= old["capacity"].items()
    for old_row, new_row in zip(old["rows"], new["rows"], strict=True):
        assert new_row["decode_tokens_per_s"] == old_row.pop("tokens_per_s_per_user")
        assert new_row["tokens_per_s_per_user"] == old_row["tokens_per_s"] / old_row["users"]
        assert new_row.items() >= old_row.items()

    for rate, row in enumerate(old["rows"], start=1):
        row |= {"rate": rate, "users": rate - 1, "tokens_per_s_per_user": 1}
    path.write_text(json.dumps(old | {"capacity": None}))
    open_loop_run = load_sweep_run(path)
    assert open_loop_run.capacity.rate
    assert open_loop_run.rows[0].tokens_per_s_per_user is None


def test_results_saved_in_format_2_load(tmp_path):
    path = tmp_path / "new.json"
    save_json(load_sweep_run(SWEEP_FORMAT_2_PATH), path)
    added_fields = {"replay": None, "simulated": False}
    assert (
        json.loads(path.read_text()) == json.loads(SWEEP_FORMAT_2_PATH.read_text()) | added_fields
    )


def test_an_unknown_format_is_rejected(tmp_path):
    path = tmp_path / "run.json"
    path.write_text('{"format_version": 3}')
    with pytest.raises(ClientError, match="format is 3"):
        load_sweep_run(path)


def test_a_report_path_may_not_overwrite_an_input_or_a_measurement(tmp_path):
    for name in ("a.json", "b.json", "a.csv", "in.html"):
        (tmp_path / name).write_bytes(SWEEP_FORMAT_1_PATH.read_bytes())
    (tmp_path / "link.html").symlink_to("a.json")
    input_paths = [tmp_path / "a.json", tmp_path / "in.html"]
    for output_name in ("b.json", "a.csv", "link.html", "in.html"):
        with pytest.raises(ClientError, match="would overwrite"):
            validate_report_path(tmp_path / output_name, input_paths)


def test_sweep_files_may_not_overwrite_an_input_or_an_unrelated_file(tmp_path):
    (tmp_path / "p.json").write_text('"Hi"')
    with pytest.raises(ClientError, match="the input"):
        SweepFiles(tmp_path / "p", input_paths=[tmp_path / "p.json"])
    with pytest.raises(ClientError, match="not a saved sweep"):
        SweepFiles(tmp_path / "p", input_paths=[])
