"""The page, its files, and the terminal's summary."""

import csv
import html
import json
import os
import re
import shutil
import subprocess
from base64 import b64decode
from xml.etree import ElementTree

import altair as alt
import pytest
from helpers.fabricated import PAIR, SEEDS, late_gates, record, study

import haltwise as hw
from haltwise.experiments.summary import Summary
from haltwise.reporting.files import notebook_html
from haltwise.reporting.pieces import Note, Table
from haltwise.utils.result import from_json
from haltwise.utils.storage import write_json

MARKUP = '=1+1 </script><b id="bold">\'\\ {{ 7 * 7 }} [red]'
CHARTS = {"lead", "readouts", "forced-exits", "exits-by-difficulty", "exit-mass", "signals", "refits"}


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("haltwise.analysis.fit_gate.STEPS", 25)  # the refits need only exist
        return study(tmp_path_factory.mktemp("runs"), PAIR, fit_gates=True).to_json()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, summary):
    """The summary alone, with markup wherever a user's words can reach."""
    folder = tmp_path_factory.mktemp("report")
    marked = json.loads(json.dumps(summary).replace("hidden_l2", json.dumps(MARKUP)[1:-1]))
    marked["experiments"][0]["difficulty_name"] = marked["name"] = marked["description"] = MARKUP
    marked["runs"].append({"name": "lost", "experiment": "", "status": "failed", "error": MARKUP})
    write_json(folder / "summary.json", "summary", marked)
    hw.report(folder)
    return folder


def read(file):
    return file.read_text(encoding="utf-8-sig")


def table(folder, name):
    with (folder / "figures" / f"{name}.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def specs(folder):
    return map(
        json.loads, re.findall(r'type="application/json">(.*?)</script>', read(folder / "report.html"))
    )


def test_the_page_leads_with_the_finding_and_names_the_targets(folder, summary):
    page = read(folder / "report.html")
    headline = html.unescape(re.sub("</?b>", "", re.search("<h1>(.*)</h1>", page)[1]))
    assert headline == summary["finding"].split(". ")[0] + "."
    assert re.findall(r"<h3>([^<]*)", page)[:6] == [
        "Policies",
        "Time",
        "Frontiers",
        "Trajectories",
        "Depth needed",
        "Diagnosis",
    ]
    assert 'targets = "all"' in html.unescape(page)
    for name in re.findall(r'href="(figures/[^"]*)"', page):
        assert (folder / name).exists()


def test_every_chart_is_valid_and_saved(folder):
    for suffix, start in ((".svg", b"<svg"), (".pdf", b"%PDF")):
        files = list(folder.glob(f"figures/*{suffix}"))
        assert {file.stem for file in files} == CHARTS
        assert all(file.read_bytes().startswith(start) for file in files)
    assert (folder / "figures/lead.png").read_bytes().startswith(b"\x89PNG")
    for spec in specs(folder):
        alt.FacetChart.validate(spec | {"datasets": {"rows": spec["datasets"]["rows"][:2]}})


def test_tables_and_charts_show_the_planted_numbers(folder, summary):
    rows = table(folder, "objectives")
    assert [row["Readout"] for row in rows] == [
        "fixed depth",
        summary["experiments"][0]["marks"][0]["readout"],
        "gate",
    ]
    assert rows[0]["D@99"] == "4.00"
    assert [float(row["D@99"]) for row in rows[1:]] == pytest.approx([2.5, 3.5], abs=0.1)
    assert table(folder, "time")[0]["Speed-up"] == "2.00"
    marks = [row["mark"] for row in next(specs(folder))["datasets"]["rows"] if "mark" in row]
    assert len(marks) == 2
    assert all(mark in summary["finding"] for mark in marks)


def test_users_text_stays_text(folder):
    assert "<b id=" not in read(folder / "report.html")
    assert MARKUP in html.unescape(read(folder / "report.html"))
    assert table(folder, "troubles")[0]["Error"] == f"'{MARKUP}"
    assert MARKUP in ElementTree.fromstring(read(folder / "figures/readouts.svg")).itertext()


PROBE = """<script>
const pause = () => new Promise(done => setTimeout(done, 300));
const chart = document.querySelector(".chart");
const fire = (node, type) => node.dispatchEvent(new MouseEvent(type, {bubbles: true}));
const faded = () => chart.querySelectorAll('.mark-line path[opacity="0.08"]').length;
(async () => {
  await pause();
  const seen = {drawn: document.querySelectorAll(".chart svg.marks").length, faded: [faded()]};
  fire(chart.querySelector('.mark-symbol.role-mark path[opacity="0"]'), "pointermove");
  await pause();
  seen.tooltip = document.getElementById("vg-tooltip-element")?.textContent;
  for (const _ of [1, 2]) {
    fire(chart.querySelector(".role-legend-label text"), "click");
    await pause();
    seen.faded.push(faded());
  }
  seen.fetched = performance.getEntriesByType("resource").length;
  seen.markup = !!document.getElementById("bold");
  document.documentElement.textContent = JSON.stringify(seen);
})();
</script>"""


@pytest.mark.slow
def test_in_a_browser_with_no_network(folder, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    (page := tmp_path / "report.html").write_text(read(folder / "report.html") + PROBE, encoding="utf-8")
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path}", "--virtual-time-budget=20000"]
    flags += [
        f"--disable-{name}" for name in ("gpu", "quic", "background-networking", "component-update", "sync")
    ]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)  # root cannot have one
    dom = subprocess.run(
        [chromium, *flags, "--dump-dom", page.as_uri()], capture_output=True, check=True, timeout=120
    )
    seen = json.loads(re.search(rb'\{"drawn".*\}', dom.stdout)[0])
    assert re.search(r"fixed prior, confidence.*Accuracy\d+\.\d\d%", seen.pop("tooltip"))
    assert seen == {"drawn": len(CHARTS), "faded": [0, 3, 0], "fetched": 0, "markup": False}


def test_several_experiments_seeds_and_betas(tmp_path, cli):
    grids = f'{SEEDS}name = "mano"\nobjective.beta = [0.1, 0.2]\n[[grid]]\nname = "once"\nmodel.loops = 1\n'

    def plant(run):
        worse = run.settings.objective.kind == "gate" and run.settings.objective.beta == 0.1
        return late_gates(run) | {"ceiling": 0.8 if worse or run.settings.seed == 2 else 1}

    summary = study(tmp_path, grids, plant)
    out, summary = str(summary), summary.to_json()
    assert cli("report", tmp_path, "--json").json["report"] == str(tmp_path / "report.html")
    rows = table(tmp_path, "mano-objectives")
    assert rows[0]["D@95"] == "4.00 ± 0.00 (2 of 3 seeds)"
    assert rows[-1]["Model"] == "linear gate, uniform, β = 0.2"
    assert table(tmp_path, "mano-betas")[0]["D@95"] == "N/A"
    assert table(tmp_path, "all-claims")[2]["once"] == "not run"
    assert {file.name for file in tmp_path.glob("figures/once-*.svg")} >= {"once-forced-exits.svg"}
    assert (summary["runs"][-1]["policy"], summary["runs"][-1]["diagnosis"]) == (None, None)
    assert "no earlier exit" in out
    assert out.count("Diagnosis of") == 1


def test_a_study_with_no_finished_run(tmp_path):
    study(tmp_path, PAIR, lambda run: None)
    for text in (str(hw.report(tmp_path)), read(tmp_path / "report.html")):
        assert "No run has finished" in text
        assert "unfinished" in text


def test_the_terminal_ends_with_the_diagnosis_and_each_policy(summary):
    out = str(from_json(Summary, summary))
    assert out.strip().startswith(summary["finding"])
    assert "Diagnosis of linear-uniform-beta0.1-seed0 against fixed-uniform-seed0" in out
    assert all(run["policy"]["calibration"]["statement"] in out for run in summary["runs"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        ({"type": "compact study"}, "has no report"),
        ({"type": "study", "experiments": [{}], "runs": []}, "name is missing"),
        ({"type": "study", "name": 1}, "name is damaged"),
    ],
)
def test_a_bad_summary_is_one_message(tmp_path, cli, content, cause):
    if content:
        write_json(tmp_path / "summary.json", "summary", content)
    outcome = cli("report", tmp_path)
    assert outcome.code == 2
    assert "summary.json" in outcome.err
    assert cause in outcome.err


@pytest.mark.parametrize(("make", "curve"), [(hw.compare, "entropy"), (hw.diagnose, "examined: gate")])
def test_a_notebook_shows_tables_and_a_chart(make, curve):
    result = make(*(record(split, 0, gate=True) for split in ("validation", "test")))
    shown = result._repr_html_() + notebook_html(
        None, [Note(MARKUP, MARKUP), Table(MARKUP, [MARKUP], [[MARKUP]])]
    )
    assert "<table>" in shown
    assert "<b id=" not in shown
    assert curve in b64decode(re.search('base64,([^"]*)', shown)[1]).decode()
