"""The viewer of the reports, driven in headless Chromium."""

import base64
import io
import os
import re
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy import ndimage
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

import regsure
from regsure.cli import main
from regsure.core.verdict import Finding, FindingCode, Verdict
from regsure.outputs.descriptors import ScalarMapOutput, Summary, ViewerOutput
from regsure.outputs.page import set_case_title
from regsure.outputs.report import render_report
from regsure.outputs.viewer.content import PlacedImage, ViewerContent, ViewerFrame, ViewerLabels
from regsure.outputs.viewer.display_volumes import choose_colours
from transform_cases import create_image

# The voxel axes run along -P, S and -L, so that the viewer has to permute and flip them.
AFFINE = np.array([[0, 0, -2, 40], [-1.5, 0, 0, 30], [0, 2, 0, -30], [0, 0, 0, 1]])
POINTS = np.moveaxis(np.tensordot(AFFINE[:3, :3], np.indices((40, 30, 40)), 1), 0, -1) + AFFINE[:3, 3]
SPOT, ERROR_PEAK = np.array([20, -12, 14]), np.array([-16, 9, -10])  # LPS mm: left, anterior, superior; and opposite.
SHIFT = sitk.TranslationTransform(3, (-12, 0, 0))
HOSTILE_TEXT = "</script><img src=x onerror=alert(1)> \\1"


def create_ball(centre, radius):
    return np.linalg.norm(POINTS - centre, axis=-1) < radius


def create_texture(seed):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(64, 64)), 2)


def create_scan(shift=0.0):
    return create_image(
        100.0 + 150 * create_ball(SPOT + np.array([shift, 0, 0]), 7) - 100 * (POINTS[..., 2] < -28), AFFINE
    )


def render_pair_report():
    layers = np.multiply.outer(create_ball(SPOT + SHIFT.GetOffset(), 10), [0, 7]).astype(np.uint8)
    labels = ViewerLabels("spot", PlacedImage(create_image(layers, AFFINE), SHIFT))
    frame = ViewerFrame("moving", PlacedImage(create_scan(-12), SHIFT), PlacedImage(create_scan(-12)))
    errors = create_image(5 / (1 + np.linalg.norm(POINTS - ERROR_PEAK, axis=-1) / 10), AFFINE)
    outputs = [
        ViewerOutput(
            title="Alignment", load=lambda: ViewerContent(fixed=create_scan(), frames=[frame], labels=[labels])
        ),
        ScalarMapOutput(title="Error", legend="Error, mm", load=lambda: errors, limits=(0, 6), marks_maximum=True),
    ]
    position = dict(zip(("x_mm", "y_mm", "z_mm"), SPOT.tolist(), strict=True))
    finding = Finding(FindingCode.LOW_OVERLAP, Verdict.CHECK, HOSTILE_TEXT, position)
    return render_report(Summary(title="Pair", headline="", verdict=Verdict.CHECK, findings=[finding]), outputs)


@pytest.fixture(scope="module")
def browser():
    paths = [shutil.which(name) for name in ("chromium", "chromedriver")]
    assert all(paths), "Install Chromium and ChromeDriver (Debian: chromium, chromium-driver)."
    options = webdriver.ChromeOptions()
    options.binary_location = paths[0]
    for switch in ("headless", "disable-gpu", "disable-quic", "disable-component-update", "window-size=1100,1000"):
        options.add_argument(f"--{switch}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(paths[1])) as driver:
        yield driver


@pytest.fixture(scope="module")
def pair_report(tmp_path_factory):
    path = tmp_path_factory.mktemp("viewer") / "report.html"
    path.write_text(set_case_title(set_case_title(render_pair_report(), "earlier"), HOSTILE_TEXT), "utf-8")
    return path


def wait_until(browser, condition):
    WebDriverWait(browser, 60, poll_frequency=0.05).until(lambda _: condition())


def open_report(browser, path):
    browser.get(path.as_uri())
    wait_until(browser, lambda: find_elements(browser, "#viewer[data-ready]"))
    assert browser.get_log("browser") == []


def find_elements(browser, selector):
    return browser.find_elements("css selector", selector)


def select_option(browser, name, value):
    Select(browser.find_element("name", name)).select_by_value(value)


def read_view(browser, index=0, stage="after"):
    uri = browser.execute_script("return arguments[0].toDataURL()", find_elements(browser, f".{stage} canvas")[index])
    return np.array(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).convert("RGB"), int)


def read_readout(browser):
    return find_elements(browser, ".readout")[0].text


def read_position(browser):
    return np.array(re.search(r"\((.*?)\)", read_readout(browser))[1].split(", "), float)


def find_centroid(mask):
    """Return the centroid of ``mask`` as fractions of its height and width."""
    return np.argwhere(mask).mean(axis=0) / mask.shape


def test_a_finding_leads_to_its_position_in_radiological_orientation(browser, pair_report):
    open_report(browser, pair_report)
    find_elements(browser, ".markers button")[1].send_keys(Keys.ENTER)
    np.testing.assert_allclose(read_position(browser), SPOT, atol=1.01)
    # Left is on the right, anterior at the top of the axial view and on the left of the sagittal view.
    for index, expected in enumerate([(0.29, 0.74), (0.25, 0.74), (0.25, 0.29)]):
        np.testing.assert_allclose(find_centroid(read_view(browser, index).min(axis=-1) > 200), expected, atol=0.03)


def test_each_comparison_shows_the_misalignment_before_and_none_after(browser, pair_report):
    open_report(browser, pair_report)
    find_elements(browser, ".markers button")[1].click()
    select_option(browser, "stage", "both")
    before, after = (read_view(browser, stage=stage) for stage in ("before", "after"))
    assert find_centroid(before[..., 0] - before[..., 1] > 100)[1] == pytest.approx(0.6, abs=0.03)
    assert not (before == (255, 80, 60)).all(axis=-1).any()
    is_outline = (after == (255, 80, 60)).all(axis=-1)
    np.testing.assert_allclose(find_centroid(is_outline), (0.29, 0.74), atol=0.03)
    browser.find_element("name", "showLabels").send_keys(Keys.SPACE)
    assert not (read_view(browser) == (255, 80, 60)).all(axis=-1).any()

    select_option(browser, "mode", "edges")
    for stage, expected_column in (("before", 0.59), ("after", 0.74)):
        is_edge = (read_view(browser, stage=stage) == (255, 220, 0)).all(axis=-1)[:, 84:]
        assert 0.2 + 0.8 * find_centroid(is_edge)[1] == pytest.approx(expected_column, abs=0.03)

    views = {}
    for mode in ("fixed", "moving", "checkerboard"):
        select_option(browser, "mode", mode)
        views[mode] = read_view(browser, stage="before")[..., 0]
    shown = views["checkerboard"][np.abs(views["fixed"] - views["moving"]) > 100]
    assert 0.3 < np.mean(shown == views["fixed"][np.abs(views["fixed"] - views["moving"]) > 100]) < 0.7


def test_the_keyboard_reaches_the_worst_location_and_moves_through_the_slices(browser, pair_report):
    open_report(browser, pair_report)
    legend = find_elements(browser, "[data-map]")[0]
    assert not legend.is_displayed()
    find_elements(browser, ".markers button")[0].send_keys(Keys.ENTER)
    np.testing.assert_allclose(read_position(browser), ERROR_PEAK, atol=0.1)
    assert read_readout(browser).endswith("Error, mm: 5")
    assert legend.is_displayed()
    find_elements(browser, ".after canvas")[0].send_keys(Keys.PAGE_UP, Keys.ARROW_RIGHT, Keys.ARROW_DOWN)
    find_elements(browser, ".after input")[0].send_keys(Keys.ARROW_RIGHT)
    np.testing.assert_allclose(read_position(browser) - ERROR_PEAK, (2, 1.5, 4), atol=0.1)


def test_titles_and_findings_stay_text(browser, pair_report):
    open_report(browser, pair_report)
    assert browser.title == find_elements(browser, "h1")[0].text == f"{HOSTILE_TEXT}: Pair"
    assert find_elements(browser, ".markers button")[1].text == f"Go to: {HOSTILE_TEXT}"


def test_without_scripts_the_report_shows_pictures_and_no_dead_controls(browser, pair_report):
    browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
    try:
        browser.get(pair_report.as_uri())
        pictures = find_elements(browser, "img")
        assert [picture.is_displayed() for picture in pictures] == [True] * 9
        assert not find_elements(browser, "button, select, canvas")
    finally:
        browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": False})


def test_a_series_plays_before_and_after_side_by_side(browser, tmp_path):
    def create_frame(shift):
        voxels = np.zeros((40, 60), np.float32)
        voxels[1:-1, 1:-1], voxels[15:25, 10 + shift : 20 + shift] = 50, 200
        return PlacedImage(sitk.GetImageFromArray(voxels))

    frames = [ViewerFrame(f"frame {index}", create_frame(0), create_frame(index // 4)) for index in range(100)]
    content = ViewerContent(fixed=create_frame(0).source, frames=frames, is_series=True)
    finding = Finding(FindingCode.LOW_OVERLAP, Verdict.CHECK, "Frame 98 moves.", {"frame": 98})
    summary = Summary(title="Series", headline="", verdict=Verdict.CHECK, findings=[finding])
    (tmp_path / "report.html").write_text(
        render_report(summary, [ViewerOutput(title="Frames", load=lambda: content)]), "utf-8"
    )
    open_report(browser, tmp_path / "report.html")
    find_elements(browser, ".markers button")[0].click()
    assert read_readout(browser).startswith("frame 98")
    columns = [
        60 * find_centroid(read_view(browser, stage=stage).min(axis=-1) > 200)[1] for stage in ("before", "after")
    ]
    np.testing.assert_allclose(columns, (39, 15), atol=0.5)
    browser.find_element("name", "play").send_keys(Keys.ENTER)
    wait_until(browser, lambda: not read_readout(browser).startswith("frame 98"))


def test_a_cohort_page_lists_the_worst_pair_first_and_links_to_titled_reports(browser, tmp_path):
    textures = [create_texture(seed) for seed in range(2)]
    for name, voxels in {"a": textures[0], "b": np.roll(textures[0], 2, 0), "c": textures[1]}.items():
        sitk.WriteImage(sitk.GetImageFromArray(voxels), tmp_path / f"{name}.nrrd")
    (tmp_path / "pairs.csv").write_text("name,fixed,moving\nshifted,a.nrrd,b.nrrd\nunrelated,a.nrrd,c.nrrd\n")
    main(["rigid", str(tmp_path / "pairs.csv"), "--title", "Cohort 7", "-o", str(tmp_path / "out")])
    browser.get((tmp_path / "out" / "report.html").as_uri())
    assert browser.title.startswith("Cohort 7: ")
    assert [name.text for name in find_elements(browser, ".gallery b")] == ["unrelated", "shifted"]
    thumbnails = find_elements(browser, ".gallery img")
    assert [thumbnail.get_property("naturalWidth") for thumbnail in thumbnails] == [160, 160]
    thumbnails[0].click()
    wait_until(browser, lambda: find_elements(browser, "#viewer[data-ready]"))
    assert browser.title == "unrelated: Rigid registration"


def test_a_group_gallery_begins_with_the_outlier_and_selects_it_in_the_viewer(browser, tmp_path):
    images = [np.roll(create_texture(0), shift, 0) for shift in range(3)]
    images.insert(2, create_texture(1))
    regsure.register_group(images, model="rigid", names=["a", "b", "outlier", "c"]).save(tmp_path / "out")
    open_report(browser, tmp_path / "out" / "report.html")
    assert read_readout(browser).startswith("a ")
    find_elements(browser, ".gallery a")[0].send_keys(Keys.ENTER)
    wait_until(browser, lambda: read_readout(browser).startswith("outlier "))


def test_the_blurrier_of_two_images_gets_the_hot_colours():
    noise = np.random.default_rng(0).normal(size=POINTS.shape[:3])
    sharp, blurred = create_image(noise, AFFINE), create_image(ndimage.gaussian_filter(noise, 2), AFFINE)
    pairs = [(sharp, blurred), (blurred, sharp), (sharp, sharp)]
    assert [choose_colours(*pair) for pair in pairs] == ["hot-moving", "hot-fixed", "green-magenta"]


def test_a_report_of_large_noisy_volumes_stays_under_five_megabytes():
    noise = sitk.GetImageFromArray(np.random.default_rng(0).random((130, 130, 130), np.float32))
    frames = [ViewerFrame("moving", PlacedImage(noise), PlacedImage(noise))]
    output = ViewerOutput(title="Alignment", load=lambda: ViewerContent(fixed=noise, frames=frames))
    assert len(render_report(Summary(title="Noise", headline=""), [output])) < 5e6
