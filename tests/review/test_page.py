"""The live page and the report, in Chromium."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from sdm_fast.report.page import render_static_page
from sdm_fast.report.report import build_report_data
from sdm_fast.review.project import HistoryPoint
from tests.report.support import make_report
from tests.review.browser import PHONE
from tests.review.support import (
    HOSTILE_NAMES,
    fill_disk,
    list_true_labels,
    read_project_rows,
    read_saved_labels,
    wait_until,
    write_pool,
)


@pytest.fixture(autouse=True)
def stack_only_equal_images(monkeypatch):
    """To the tiny backbone, most images of a class are near-duplicates."""

    def find_first_duplicates(features, _):
        return (np.abs(features[:, None] - features).max(2) < 1e-4 * np.abs(features).max()).argmax(1)

    monkeypatch.setattr("sdm_fast.review.learning.learner.find_bursts", find_first_duplicates)


@pytest.fixture
def labeled_client(start_server, pool):
    client = start_server()
    client.session.set_labels(list_true_labels(pool))
    client.wait_until_idle()
    return client


def test_page_goes_from_no_labels_to_all_exports(start_server, load_page, pool, project, tmp_path):
    client = start_server()
    driver = load_page(client.url)
    expect(driver.page).to_have_title("insects")
    expected = {}
    for _ in range(6):
        names = driver.get_tile_names()
        assert not expected.keys() & set(names)
        label = Path(names[0]).parent.name
        included = [name for name in names if name.startswith(label)][:3]
        for name in set(names) - set(included):
            driver.get_tile(name).click()
        key = dict(client.call_api("get_state")["keys"]).get(label)
        if key or label == "odd":
            driver.press_keys(key or "o")
        else:
            driver.pick_class(label)
        expected |= dict.fromkeys(included, label.replace("odd", "_outlier"))
        assert read_saved_labels(project) == expected
    assert len(expected) > 6

    driver.press_keys("z")
    assert driver.get_tile_names() == names and not read_saved_labels(project).keys() & set(included)
    driver.press_keys("s")
    assert not set(names) & set(driver.get_tile_names())
    client.wait_until_idle()
    driver.open_link("Progress")
    expect(driver.page.locator(".class-bars a")).to_have_count(len(client.call_api("get_state")["classes"]) + 1)
    driver.page.get_by_role("button", name="Export").click()
    for action in ("Sort", "Save model", "Write table", "Write report"):
        driver.page.get_by_role("button", name=action, exact=True).click()
    expect(driver.page.locator(".export .success")).to_have_count(4)
    assert all((project / name).is_file() for name in ("model/model.safetensors", "scores.csv", "report.html"))
    assert len(list((tmp_path / "project-sorted").rglob("*.png"))) == 80


def test_grid_labels_by_keyboard_without_moving_tiles(labeled_client, load_page, project):
    labeled_client.session.set_keep(1)
    driver = load_page(f"{labeled_client.url}#class/ant")
    names = driver.get_tile_names()
    initial = read_saved_labels(project)
    driver.press_keys("ArrowRight", "2", "y", "o")
    assert read_saved_labels(project) == initial | {names[0]: "bee", names[1]: "ant", names[2]: "_outlier"}
    labeled_client.wait_until_idle()
    expect(driver.get_tile(names[0]).locator(".is-labeled")).to_have_text("bee")
    expect(driver.page.get_by_role("button", name="Refresh")).to_be_visible()
    assert driver.get_tile_names() == names

    driver.press_keys("z", "z", "z")
    assert read_saved_labels(project) == initial and driver.get_tile_names(".is-cursor") == names[:1]
    driver.press_keys("Shift+ArrowRight", "Shift+ArrowRight")
    assert driver.get_tile_names(".is-selected") == names[:3]
    driver.press_keys("Escape", "Enter")
    expect(driver.page.locator(".viewer img.original")).to_have_attribute("alt", names[2])
    driver.press_keys("3", "ArrowLeft")
    assert read_saved_labels(project) == initial | {names[2]: "cat"}
    expect(driver.page.locator(".viewer .is-labeled")).to_have_text("cat")
    driver.press_keys("Delete", "ArrowLeft", "m")
    assert read_saved_labels(project) == initial
    expect(driver.page.locator(".heading h2")).to_have_text("More like this")
    driver.page.go_back()
    expect(driver.page.locator(".heading h2")).to_have_text("ant")

    driver.pick_class("emmet", key="e")
    expect(driver.get_link("emmet").locator(".class-marker")).to_have_text("1")
    expect(driver.page.locator(".heading h2")).to_have_text("emmet")
    driver.pick_class("bee", key="e")
    expect(driver.get_link("emmet")).to_have_count(0)
    assert set(read_saved_labels(project).values()) == {"bee", "cat"}
    driver.press_keys("/")
    driver.page.keyboard.type("brown spots\n")
    expect(driver.page.locator(".empty")).to_contain_text("no text tower")


def test_page_checks_predictions_labels_and_threshold(labeled_client, load_page, pool, project):
    labeled_client.session.set_labels({pool / "ant/15.png": "bee"})
    labeled_client.wait_until_idle()
    driver = load_page(f"{labeled_client.url}#errors")
    driver.get_tile("ant/15.png").get_by_text("Keep bee").click()
    expect(driver.get_tile("ant/15.png").locator(".suspected")).to_have_count(0)
    assert read_project_rows(project)[-1]["confirmed"] == "true"

    driver.open_link("Spot check")
    driver.press_keys("y", "n", "o")
    expect(driver.page.locator(".spot-result")).to_contain_text("1 of the 3")
    assert [row["spot_check"] for row in read_project_rows(project)[-3:]] == ["right", "wrong", "wrong"]
    expect(driver.get_link("Marked wrong").locator("small")).to_have_text("1")
    driver.page.get_by_label("Outlier threshold").press("Home")
    expect(driver.page.locator(".threshold header span").first).to_have_text("1 outlier")


def test_progress_shows_history_and_says_when_labels_stop_helping(labeled_client, load_page):
    (point,) = labeled_client.call_api("get_state")["overview"]["history"]
    assert point["answer_count"] == 15
    driver = load_page(f"{labeled_client.url}#progress")
    for changed_fraction, advice in ((0.2, "Keep labeling"), (0.0, "stopped helping")):
        history = [HistoryPoint(count, 0.9, changed_fraction, [0.8, 1.0]) for count in range(10, 110, 10)]
        with labeled_client.session.workspace.project.edit() as draft:
            draft.update_settings(history=history)
        expect(driver.page.locator(".advice")).to_contain_text(advice)
    expect(driver.page.get_by_label("90% sorted right after 100 answers")).to_be_visible()


def test_two_tabs_keep_each_others_answers_and_failures_are_shown(labeled_client, load_page, project):
    first, second = (load_page(f"{labeled_client.url}#directory/4") for _ in range(2))
    names = first.get_tile_names()
    initial = read_saved_labels(project)
    for name in names[:2]:
        first.get_tile(name).click()
    first.press_keys("1")
    second.get_tile(names[1]).click()
    second.press_keys("2")
    first.press_keys("z", "Escape")
    assert read_saved_labels(project) == initial | {names[1]: "bee"}
    expect(first.get_tile(names[1]).locator(".is-labeled")).to_have_text("bee")

    second.get_tile(names[2]).click()
    with fill_disk():
        second.press_keys("3")
    expect(second.page.get_by_role("alert")).to_contain_text("Not saved")
    assert second.get_tile(names[2]).locator(".is-labeled").count() == 0
    second.press_keys("3")  # The selection is restored, so the answer can be repeated.
    assert read_saved_labels(project) == initial | {names[1]: "bee", names[2]: "cat"}


def test_burst_is_one_tile_that_opens_and_labels_all(start_server, load_page, pool, project, tmp_path):
    photos = Path(shutil.copytree(pool, tmp_path / "photos"))
    content = (photos / "ant/00.png").read_bytes()
    for number in (1, 2):
        (photos / f"ant/00.{number}.png").write_bytes(content + bytes(number))
    driver = load_page(f"{start_server(photos).url}#all")
    names = driver.get_tile_names()
    assert names[:2] == ["ant/00.1.png", "ant/01.png"]
    driver.get_tile(names[0]).locator(".stack").click()
    expect(driver.page.locator(".tile[title]")).to_have_count(3)
    driver.page.go_back()
    driver.get_tile(names[1]).wait_for()
    driver.get_tile(names[0]).click()
    driver.pick_class("ant")
    assert set(read_saved_labels(project)) == {"ant/00.png", "ant/00.1.png", "ant/00.2.png"}


def test_names_stay_text_in_page_and_report(start_server, load_page, tmp_path):
    photos = write_pool(tmp_path / "<b onclick=alert(1)>&amp;", class_size=3)
    for number, name in enumerate((HOSTILE_NAMES[0], os.fsdecode(b"caf\xe9"), " a\nb")):
        (photos / name).mkdir()
        (photos / f"ant/{number:02}.png").rename(photos / name / f"{name}.png")
    client = start_server(photos)
    names = [*HOSTILE_NAMES, "</script><b>"]
    client.call_api("set_labels", labels=list(enumerate(names)))
    client.wait_until_idle()
    client.session.write_report(tmp_path / "report.html")
    for url in (f"{client.url}#all", (tmp_path / "report.html").as_uri()):
        driver = load_page(url)
        assert driver.page.title() == driver.page.locator("h1").text_content() == photos.name
        for name in names:
            driver.open_link(name)
            expect(driver.page.locator(".heading h2")).to_have_text(name)
            assert driver.page.locator("b, body script, [onerror]").count() == 0
            expect(driver.page.locator(".tile .is-labeled")).to_have_text(name)
    assert sorted(start_server(photos).session.get_labels().values()) == sorted(names)


def test_report_is_read_only_offline_and_fits_phone(open_session, load_page, pool, tmp_path):
    session = open_session()
    session.set_labels(list_true_labels(pool))
    session.set_keep(0.7)
    session.write_report(tmp_path / "report.html")
    driver = load_page((tmp_path / "report.html").as_uri(), PHONE)
    assert driver.find_broken_images() == [] and not driver.has_horizontal_overflow()
    assert driver.page.locator(".toolbar").count() == 0
    driver.page.get_by_label("Menu").click()
    driver.get_link("Outlier groups").click()
    driver.page.get_by_text("Group 1").click()
    expect(driver.page.locator(".heading h2")).to_have_text("Outlier group")
    driver.page.locator(".tile").first.click()
    expect(driver.page.locator(".viewer")).to_contain_text("outlier")


def test_grid_reaches_last_of_million_tiles_with_few_elements(load_page, tmp_path):
    data = build_report_data(make_report(None, [0] * 3))
    data["views"]["next"] = {"images": [0] * 999_999 + [2], "total": 1_000_000}
    (tmp_path / "report.html").write_text(render_static_page("large", data), "utf-8")
    driver = load_page(f"{(tmp_path / 'report.html').as_uri()}#next")
    driver.page.locator(".grid").evaluate("grid => grid.scrollTo(0, grid.scrollHeight)")
    expect(driver.get_tile("row 2")).to_be_in_viewport(ratio=0.99)
    assert driver.page.locator(".tile").count() < 60
    driver.press_keys("Home")
    wait_until(lambda: driver.page.locator(".is-cursor").evaluate("cell => cell.position") == 0)
