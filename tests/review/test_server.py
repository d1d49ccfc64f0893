"""The running server, through HTTP."""

import contextlib
import io
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

from sdm_fast.cli import review
from sdm_fast.review.server.runner import open_listener
from tests.review.support import (
    TIMEOUT_SECONDS,
    ServerClient,
    list_true_labels,
    read_project_rows,
    read_saved_labels,
    write_pool,
)
from tests.support import capture_cli_error, format_flags, read_csv_rows


@pytest.fixture
def start_command(pool, project, tmp_path):
    """Provide a function that starts `sdm-fast review` in a process whose `import torch` never returns."""
    (tmp_path / "torch.py").write_text("import threading\nthreading.Event().wait()\n")
    command = [sys.executable, "-m", "sdm_fast", "review", pool, "--project", project, "--no-browser"]
    with contextlib.ExitStack() as stack:

        def start_process():
            environment = os.environ | {"PYTHONPATH": str(tmp_path)}
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment))
            stack.callback(process.kill)
            return process, ServerClient(executor.submit(process.stdout.readline).result(TIMEOUT_SECONDS).strip())

        executor = stack.enter_context(ThreadPoolExecutor())
        yield start_process


def test_command_serves_before_torch_and_keeps_answers_through_kill_and_full_disk(start_command, project):
    (first_process, first), (second_process, second) = start_command(), start_command()
    assert first.send_request("")[0] == first.send_request("thumbnails/0")[0] == 200
    assert len(first.call_api("get_suggestions", count=9)["queries"]) == 9
    assert len(first.list_tiles("all")) == 80
    acknowledged = []

    def send_answers(client, indices):
        with contextlib.suppress(OSError):
            for index in indices:
                client.call_api("set_labels", labels=[[index, f"class {index}"]])
                acknowledged.append(index)
                if index == 41:
                    first_process.kill()  # from the other server's thread, so the first is in the middle of an answer

    with ThreadPoolExecutor() as executor:
        list(executor.map(send_answers, (first, second), (list(range(0, 80, 2)) * 50, range(1, 60, 2))))
    assert first_process.wait(TIMEOUT_SECONDS) == -signal.SIGKILL
    saved = read_saved_labels(project)
    assert {f"class {index}" for index in acknowledged} <= set(saved.values()) and 0 in acknowledged

    if hasattr(resource, "prlimit"):  # A write then stops in the middle of the file, as on a full disk.
        limits = resource.prlimit(second_process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(second_process.pid, resource.RLIMIT_FSIZE, (1000, limits[1]))
        assert "labels.csv" in second.call_api("set_labels", 507, labels=[[79, "class 1"]])["error"]
        assert read_saved_labels(project) == saved
        assert not second.list_tiles("all")[79]["isLabeled"]
        resource.prlimit(second_process.pid, resource.RLIMIT_FSIZE, limits)
    second.call_api("set_labels", labels=[[79, "class 1"]])
    second_process.send_signal(signal.SIGINT)
    assert second_process.wait(TIMEOUT_SECONDS) == 0
    assert start_command()[1].call_api("get_state")["counts"]["labeled"] == len(saved) + 1


def test_command_reports_unusable_port_and_backbone(pool, project, tiny_timm, capsys):
    flags = [pool, "--project", project, "--no-browser"]
    with open_listener(0) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"
        assert "cannot listen" in capture_cli_error(review.main, capsys, *flags, "--port", listener.getsockname()[1])
    assert "--arch" in capture_cli_error(review.main, capsys, *flags, "--arch", "small")
    assert "excludes" in capture_cli_error(review.main, capsys, *flags, "--model", pool, *format_flags(tiny_timm))


def test_server_gives_nothing_without_token_or_to_other_origin_or_host(start_server, project):
    client = start_server()
    port, token = client.address.port, client.address.path.strip("/")
    requests = [(path, None) for path in ("", "static/app.js", "thumbnails/0", "originals/0")]
    requests += [("api/get_state", "{}"), ("api/set_labels", '{"labels": [[0, "ant"]]}')]
    rejected_headers = [
        {"Host": f"other.invalid:{port}"},
        {"Host": f"localhost.other.invalid:{port}", "Origin": f"http://localhost.other.invalid:{port}"},
        {"Origin": "http://other.invalid"},
        {"Origin": f"http://127.0.0.1:{port + 1}"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    ]
    for path, body in requests:
        responses = [client.send_request(path, body, headers) for headers in rejected_headers]
        responses += [client.send_request(f"{prefix}/{path}", body) for prefix in ("", f"/{token[:-1]}", f"/{token}x")]
        assert {(status, content) for status, _, content in responses} == {(403, b"")}
    assert read_project_rows(project) == []

    forwarded = {"Host": "localhost:9000", "Origin": "http://localhost:9000", "Sec-Fetch-Site": "same-origin"}
    for path, body in requests:
        status, headers, _ = client.send_request(path, body, forwarded)
        assert status == 200 and "default-src 'none'" in headers["Content-Security-Policy"]
    for path in ("thumbnails/80", "thumbnails/-1", "originals/ant/00.png", "static/__init__.py", "static/..%2Fapp.py"):
        assert client.send_request(path)[0] == 404


def test_api_rejects_invalid_requests_with_message(start_server, project):
    client = start_server()
    for method, parameters, message in [
        ("set_labels", {"labels": [[0, "ant"], [-1, "ant"]]}, "no image -1"),
        ("set_labels", {"labels": [[0, 1]]}, "labels.0.1"),
        ("get_tiles", {"view": 0, "start": 0, "count": 10**6}, "count"),
        ("open_view", {"kind": "similar", "value": "../a"}, "must be an index"),
        ("open_view", {"kind": "directory", "value": "99"}, "no directory"),
        ("open_view", {"kind": "text", "value": "spots"}, "no text tower"),
        ("undo_change", {"change": 5}, "can be undone"),
        ("set_keep", {"keep": 0}, "keep"),
        ("export_result", {"kind": "table", "path": str(project / "a.csv")}, "label at least one"),
    ]:
        assert message in client.call_api(method, 400, **parameters)["error"]
    client.call_api("get_tiles", 410, view=99, start=0, count=1)
    assert read_project_rows(project) == []


def test_views_reach_every_image_and_keep_their_order(start_server, pool):
    client = start_server()
    client.session.set_labels(list_true_labels(pool))
    client.session.set_keep(0.7)
    state = client.wait_until_idle()

    def count_images(tiles):
        return sum(tile["stackSize"] for tile in tiles)

    for row in state["classes"]:
        tiles = client.list_tiles("class", row["name"], order="uncertain")
        confidences = [tile["confidence"] for tile in tiles if not tile["isLabeled"]]
        assert count_images(tiles) == row["count"] and confidences == sorted(confidences)
    group_sizes = [count_images(client.list_tiles("group", tile["image"])) for tile in client.list_tiles("groups")]
    assert sum(group_sizes) == count_images(client.list_tiles("outliers")) == state["counts"]["outliers"] > 0
    assert sum(row["count"] for row in state["classes"]) + sum(group_sizes) == 80
    assert count_images(client.list_tiles("similar", 0)) == 80
    for directory in client.call_api("get_directories"):
        tiles = client.list_tiles("directory", directory["id"])
        assert {tile["name"].partition("/")[0] for tile in tiles} == {directory["name"]} and count_images(tiles) == 20

    view = client.call_api("open_view", kind="class", value="ant", order="confident")
    before = client.call_api("get_tiles", view=view["id"], start=0, count=50)
    client.call_api("rename_class", old_name="ant", new_name="bee")
    after = client.call_api("get_tiles", view=view["id"], start=0, count=50)
    assert [tile["image"] for tile in after] == [tile["image"] for tile in before]
    assert "ant" not in {tile["label"] for tile in after}


def test_spot_check_rejection_is_kept_and_acted_on(start_server, pool, tmp_path):
    client = start_server()
    client.session.set_labels(list_true_labels(pool))
    client.wait_until_idle()
    for is_right in (True, True, False):
        tile = client.call_api("get_spot_check")["tile"]
        assert client.call_api("get_spot_check")["tile"]["image"] == tile["image"]
        label = tile["label"] if is_right else None
        client.call_api("judge_prediction", image=tile["image"], predicted_class=tile["label"], label=label)
        client.wait_until_idle()

    client = start_server()
    result = client.call_api("get_spot_check")
    assert (result["judged_count"], result["right_count"]) == (3, 2)
    assert (result["low"], result["high"]) == pytest.approx(binomtest(2, 3).proportion_ci())
    assert client.call_api("get_suggestions", count=3)["queries"][0]["tiles"][0]["image"] == tile["image"]
    assert tile["image"] not in [other["image"] for other in client.list_tiles("class", tile["label"])]
    client.call_api("export_result", kind="sort", path=str(tmp_path / "sorted"))
    (unsure_file,) = (tmp_path / "sorted/_unsure").iterdir()
    assert unsure_file.read_bytes() == (pool / tile["name"]).read_bytes()
    client.call_api("export_result", kind="table", path=str(tmp_path / "scores.csv"))
    assert [row["path"] for row in read_csv_rows(tmp_path / "scores.csv") if not row["label"]] == [
        str(pool / tile["name"])
    ]


@pytest.mark.parametrize("is_archive", [False, True])
def test_server_sends_whole_frames_and_originals(start_server, tmp_path, is_archive):
    photos = write_pool(tmp_path / "photos", class_size=1)
    pixels = np.random.default_rng(0).integers(256, size=(300, 1200, 3), dtype=np.uint8)
    for name in ("wide.png", "wide.tif"):
        Image.fromarray(pixels).save(photos / name)
    (photos / "zero.jpg").write_text("not an image")
    client = start_server(Path(shutil.make_archive(photos, "gztar", photos)) if is_archive else photos)
    assert client.send_request("originals/4")[2] == (photos / "wide.png").read_bytes()
    for path, size in [("thumbnails/4", (480, 120)), ("thumbnails/5", (480, 120)), ("originals/5", (1200, 300))]:
        assert Image.open(io.BytesIO(client.send_request(path)[2]), formats=["JPEG"]).size == size
    assert client.send_request("thumbnails/6")[0] == 400
    assert client.call_api("get_state")["overview"]["skipped"]["count"] == 1
