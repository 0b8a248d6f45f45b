"""The report, in a real browser."""

import json
import re
import shutil

import pytest

from relax.doctor import diagnose
from relax.doctor.report import page as report
from relax.media import Media
from relax.record import Recorder, Run
from relax.training.previews import attachments
from tests.media import noisy_sound, noisy_video
from tests.tiny import picture

MARKUP = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!-- {{ 7 * 7 }} &amp;"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its entropy collapses after step 60 of 101, and there is markup wherever a user or a model can write."""
    folder = tmp_path_factory.mktemp("report") / "<b>run"
    with Recorder(folder, {"hf_checkpoint": MARKUP, MARKUP: MARKUP, "seed": 1234}) as recorder:
        for step in range(1, 102):
            times = {"step_time_s": 4, "generation_time_s": 3, "optimization_time_s": 1}
            entropy = 2.0 * 0.7 ** max(0, step - 60)
            recorder.log_step(step, {"reward_mean": 0.3, "entropy_mean": entropy, MARKUP: step} | times)
            chat = [{"role": "user", "content": f"Question {step}"}]
            recorder.log_samples(step, [{"prompt": chat, "response": MARKUP if step > 99 else "a.b", "reward": -step}])
        recorder.log_event(MARKUP, 1, note=MARKUP)
    return Run.open(folder)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("needs chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def visit(browser, run, tmp_path):
    """Opens the report. It must load nothing else and raise nothing."""
    path, requests, complaints = tmp_path / "report.html", [], []
    path.write_text(report.render(run), encoding="utf-8")

    def visit(**options):
        page = browser.new_page(**options)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.goto(path.as_uri())
        return page

    yield visit
    assert (set(requests), complaints) == ({path.as_uri()}, [])


@pytest.mark.parametrize("bypass_csp", [False, True])
def test_markup_stays_text_even_without_the_content_policy(visit, bypass_csp):
    page = visit(bypass_csp=bypass_csp)
    page.fill("#search", "<script>")
    assert page.locator("#found [data-field=response] dd").all_text_contents() == [MARKUP, MARKUP]
    assert page.locator(".finding [data-field=response] dd").first.text_content() == MARKUP
    assert page.title().startswith("<b>run") and MARKUP in page.inner_text("#events")
    assert page.evaluate("[window.ran, document.scripts.length, document.images.length]") == [None, 2, 0]


def test_samples_can_be_searched_ordered_and_paged(visit):
    page = visit()
    steps = page.locator("#found .step")
    assert (page.inner_text("#count"), steps.first.inner_text(), steps.count()) == ("101 of 101", "step 101", 10)
    page.click("#more")
    assert steps.count() == 20
    page.fill("#search", "QUESTION 4")
    page.fill("#to", "41")
    page.select_option("#order", "best")
    assert steps.all_inner_texts() == ["step 4", "step 40", "step 41"]
    assert page.locator("mark").first.inner_text() == "Question 4"
    page.fill("#search", ".*")
    assert page.inner_text("#count") == "0 of 101"


def test_charts_mark_the_onset_and_answer_the_pointer(visit, run):
    page, [finding] = visit(), diagnose(run).findings
    assert page.inner_text(".verdict h2") == f"Trouble began at step {finding.first_step}"
    chart = page.locator("#ENTROPY_COLLAPSE [data-metric=entropy_mean]")
    plot, mark = chart.locator(".plot").bounding_box(), chart.locator(".onset").bounding_box()
    assert 1 + 100 * (mark["x"] - plot["x"]) / plot["width"] == pytest.approx(finding.first_step, abs=0.5)
    chart.locator(".plot").hover()
    assert chart.locator("output").inner_text() == "step 51: 2"
    assert page.inner_text(".phases").split()[:5] == ["generation", "75%", "5", "min", "3"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_follows_the_system_s_theme_and_fits_a_phone(visit, scheme):
    page = visit(color_scheme=scheme, viewport={"width": 390, "height": 800})

    def is_dark():
        return int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

    assert is_dark() == (scheme == "dark")
    page.click("#theme")
    assert is_dark() == (scheme == "light")
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def embedded(html):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', html)[1])


def test_samples_can_be_left_out(run):
    assert "Question" in report.render(run) and "Question" not in report.render(run, samples=False)


def test_a_long_run_gives_a_small_file_that_keeps_its_spike_and_its_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("relax.doctor.report.samples.MAX_SAMPLES", 100)
    with Recorder(tmp_path) as recorder:
        for step in range(1, 5001):
            recorder.log_step(step, {"odd": 30 if step == 1234 else 1})
            recorder.log_samples(step, [{"response": "start" + "x" * (20_000 if step == 1 else 0) + "end"}])
    html = report.render(Run.open(tmp_path))
    samples = embedded(html)["samples"]
    assert len(html) < 100_000 and len(samples) <= 100 and "A selection" in html
    assert (samples[0]["step"], samples[-1]["step"]) == (1, 5000)
    assert re.fullmatch(r"startx+\n\[… 12,008 characters left out …\]\nx+end", samples[0]["response"])
    outline = re.search(r'class="band" points="(.*?)"', html)[1].split()
    x, y = min((tuple(map(float, point.split(","))) for point in outline), key=lambda point: point[1])
    assert x == pytest.approx(24.7, abs=0.5) and y < 10


def test_a_sample_shows_its_picture_its_frames_and_its_sound(browser, tmp_path):
    shown = Media((picture("red"),), (noisy_video(0, sound=noisy_sound(0, 2)),)).as_inputs()
    (tmp_path / "secret.jpg").write_bytes(picture("blue", kind="JPEG"))
    with Recorder(tmp_path / "run") as recorder:
        recorder.log_step(1, {"reward_mean": 0.5})
        outside = [{"about": MARKUP, "preview": "../secret.jpg"}]
        recorder.log_samples(1, [{"reward": 1, "media": lambda: attachments([shown])}, {"reward": 0, "media": outside}])
    run, page = Run.open(tmp_path / "run"), browser.new_page()
    page.set_content(report.render(run))
    page.wait_for_function("() => document.querySelector('#found audio').duration > 0")
    assert page.evaluate("[...document.images].map((i) => [i.naturalWidth, i.naturalHeight])") == [[70, 50], [390, 64]]
    assert page.evaluate("document.querySelector('#found audio').duration") == pytest.approx(2, abs=0.2)
    captions = {"image, 70 x 50", "video, 4 frames of 96 x 64, 0.5 s apart", "its sound, 2.0 s", MARKUP}
    assert set(page.locator("#found figcaption").all_text_contents()) == captions
    assert ";base64," not in report.render(run, samples=False)


def answers(step, passed, response="the answer"):
    return [
        {"row": row, "prompt": f"Problem {row}", "response": f"{response} {row} at {step}", "reward": int(ok)}
        | {"passed": ok, "label": "the label", "metadata": {"note": "the metadata"}}
        for row, ok in enumerate(passed)
    ]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Of its 9 sources, the smallest falls from 0.75 to 0.25. On its held-out set, 2 prompts turn right and 1 wrong."""
    with Recorder(folder := tmp_path_factory.mktemp("mixed")) as recorder:
        for step in range(61):
            row = {f"{kind}_by_source.s{i}": 0.12 for i in range(8) for kind in ("reward", "share")}
            small = {"share": 0.04, "reward": 0.75 if step < 30 else 0.25, "length": 200}
            row |= {f"{kind}_by_source.{MARKUP}": value for kind, value in small.items()}
            recorder.log_step(step, row | {"reward_mean": step / 100})
        for step, passed in ((0, [False, False, True, False]), (60, [True, True, False, False])):
            scores = {"reward_mean": sum(passed) / 4, "reward_stderr": 0.125}
            recorder.log_step(step, {f"eval.{MARKUP}.{name}": value for name, value in scores.items()})
            recorder.log_evaluation(step, MARKUP, answers(step, passed, MARKUP))
    return Run.open(folder)


def test_sources_standard_errors_and_changed_prompts_are_shown_as_text_on_a_phone(browser, mixed):
    page = browser.new_page(bypass_csp=True, viewport={"width": 390, "height": 800})
    page.set_content(report.render(mixed))
    rows = page.locator(".sources [role=row]")
    cells = [f"{MARKUP} getting worse", "", "0.75 → 0.25", "4.0% → 4.0%", "200 → 200"]
    assert (rows.count(), rows.nth(1).locator("[role=cell]").all_text_contents()) == (10, cells)
    rewards = page.locator("#sources .chart").first
    rewards.locator(".plot").hover(position={"x": 60, "y": 20})
    assert re.fullmatch(r"steps? [\d to]+: 0.75", rewards.locator("output").first.inner_text())

    page.mouse.move(0, 0)
    charts = page.locator(".curves .chart")
    assert charts.locator("output").all_inner_texts() == ["0.6", "0.5 ± 0.12"]
    line, band = (
        [float(point.split(",")[1]) for point in charts.last.locator(shape).get_attribute("points").split()]
        for shape in (".trend", ".error")
    )
    assert band[3] - band[0] == pytest.approx(line[0] - line[1], abs=0.2)  # Two errors are as much as the score rose.

    assert "of 4 prompts, 2 turned right and 1 turned wrong" in page.inner_text("#evaluations")
    page.click("text=Turned wrong (1)")
    shown = page.locator("#evaluations details[open] dd:visible").all_text_contents()
    assert shown == ["Problem 2", "the label", '{"note": "the metadata"}', f"{MARKUP} 2 at 0", f"{MARKUP} 2 at 60"]
    state = "[window.ran, document.images.length, document.documentElement.scrollWidth]"
    assert page.evaluate(state) == [None, 0, 390]


def test_without_samples_only_the_counts_of_changed_prompts_remain(mixed):
    html = report.render(mixed, samples=False)
    assert "2 turned right" in html and not re.search("Problem|the label|the metadata|2 at 60", html)


def test_many_long_changed_responses_stay_within_the_bound(tmp_path):
    with Recorder(tmp_path) as recorder:
        for name in "abc":
            recorder.log_evaluation(0, name, answers(0, [True, False] * 30, "<" * 9000))
            recorder.log_evaluation(5, name, answers(5, [False, True] * 30, "<" * 9000))
    html = report.render(Run.open(tmp_path))
    assert 2_000_000 < len(html.encode()) < 3_050_000
    assert html.count("Turned wrong (30)") == 3 and html.count("are shown, to keep this file small") == 6
