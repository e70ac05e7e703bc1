import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from eopt.extract.decisions import Decision, Step
from eopt.frontier_rows import FrontierRow
from eopt.inspection import Inspection, LiveTensor, PeakNode, Timeline
from eopt.report import render
from eopt.report.charts import column_maxima
from eopt.stats import Stats

MIB = 1 << 20
HOSTILE = "</title><script>document.write('x')</script><img src=x>\"'&amp;"
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def inspection(live, name="scores", tensors=1):
    peak = max(live, default=0)
    tensor = LiveTensor(name, name, name, "float", (name,), name, peak // tensors, (name,), name)
    timeline = Timeline(tuple(live), (1000.0,) * len(live))
    node = PeakNode(name, name, (name,), (name,))
    return Inspection(peak, MIB, MIB, 10**9, len(live), {name: 8}, node, (tensor,) * tensors, timeline)


def whole_page(name, steps=10, count=1):
    live = [(step * 7919) % 100 * MIB for step in range(steps)]
    stats = Stats(
        steps=[Step("tiled", name, -3 * MIB, 0, 2e6)],
        decisions=[Decision("tiled", (name,) * 5, name, 5 * MIB, 1500.0)] * count,
        warnings=[name],
    )
    frontier = [FrontierRow(name, n * MIB, n * MIB, 0, 1e6, 1 + 1 / n, 10, name) for n in (2, 4, 50)]
    before, after = inspection(live, name, count), inspection([size // 4 for size in live], name, count)
    return render(name, before=before, after=after, stats=stats, frontier=frontier)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_shows_peaks_steps_decisions_and_the_frontier():
    page = Page(whole_page("scores"))
    shown = {"before: 95.0 MiB", "after: 23.8 MiB", "was 95.0 MiB, −75.0%", "−3.0 MiB", "+2.0 ms"}
    assert shown | {"5.0 MiB", "+1.5 µs", " and 3 more", "1.25×", "Plan"} <= set(page.texts)
    assert (page.tags.count("svg"), page.tags.count("circle")) == (2, 3)


def test_names_stay_text():
    page = Page(whole_page(HOSTILE))
    assert page.tags == Page(whole_page("scores")).tags
    assert HOSTILE in page.texts
    assert not page.attributes & {"src", "href"}
    assert rb"a\u202eb\udc80\x00" in whole_page("a\u202eb\udc80\0").encode()


def test_a_large_model_gives_a_small_page():
    html = whole_page("n" * 60, steps=10_000, count=2000)
    assert len(html) < 600_000
    assert "Another 1,688 are left out." in html


def test_downsampling_keeps_a_brief_peak():
    live = [1] * 10_000
    live[5432] = 99
    maxima = column_maxima(Timeline(tuple(live), (1.0,) * 10_000), lambda time: int(time // 100))
    assert maxima[:100] == [1] * 54 + [99] + [1] * 45


def test_an_empty_model_has_a_page():
    html = render("empty", before=replace(inspection([]), peak_node=None, tensors=()))
    assert "computes nothing" in html


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
def test_chromium_lays_the_page_out(tmp_path):
    # The probe measures the page from outside, since the page itself allows no script.
    (tmp_path / "report.html").write_text(whole_page(HOSTILE * 2, steps=10_000, count=500), encoding="utf-8")
    (tmp_path / "probe.html").write_text("""
        <iframe src="report.html" width="1000" onload="
            const page = this.contentDocument;
            const box = query => page.querySelector(query).getBoundingClientRect();
            document.title = [page.querySelectorAll('script, img').length,
                page.documentElement.scrollWidth, page.documentElement.scrollHeight,
                box('.area.before').height, box('.area.after').height].join(' ')"></iframe>""")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    done = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=60, check=True
    )
    injected, width, height, before, after = map(
        float, re.search("<title>(.*)</title>", done.stdout)[1].split()
    )
    assert injected == 0
    assert width <= 1000
    assert height < 12_000
    assert before > 150
    assert after == pytest.approx(before / 4, rel=0.05)
